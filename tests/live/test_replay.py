"""A failure's op or block is saved, and `healthpill replay` says what the failure depends on."""

import gc
import json
import os
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import pytest
import torch
from conftest import HEALTHPILL
from replayed_models import LATE, Block, Glitch, fail, stack

import healthpill
from healthpill._replay import experiments, file


def saved_failure(files, op, **options):
    fail(stack(op), files.logdir, **options)
    return file.load(files.diagnose()["origin"]["saved_unit"])


def cause_of(failure):
    each = [experiments.examine(failure, unit) for unit in failure.units]
    return experiments.conclude(failure, each).cause


def replay(files, *flags):
    result = files.command("replay", "--format", "json", *flags)
    assert result.returncode == 0, result.stderr
    assert "runs the trainer's code" in result.stderr
    return json.loads(result.stdout)


def run_alone(script):
    """It can import PyTorch, and neither healthpill nor the tests."""
    assert "healthpill" not in script.read_text()
    command = [sys.executable, "-E", script]
    return subprocess.run(command, cwd="/", capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("bad_step", [3, LATE])
@pytest.mark.parametrize(
    ("op", "units", "cause"),
    [
        ("log_of_zero", ["log", "1"], "repeatable"),
        ("root_of_zero", ["sqrt", "1"], "repeatable"),
        ("opaque_kernel", ["Abs", "1"], "repeatable"),
        ("custom_op", ["magnitude", "1"], "repeatable"),
        ("checkpointed_kernel", ["Abs", "1"], "repeatable"),
        ("in_place", ["1"], "repeatable"),
        ("overflow_in_half", ["exp", "1"], "precision"),
        ("overflow_under_autocast", ["linear", "1"], "precision"),
        ("underflow_before_a_log", ["log", "1"], "precision"),
        ("after_dropout", ["1"], "repeatable"),
        ("nested_autocast", ["linear", "1"], "precision"),
        ("delayed_scale", ["1"], "inconclusive"),
        ("pythons_random", ["1"], "inconclusive"),
        ("glitch", ["Glitch", "1"], "not_reproduced"),
    ],
)
def test_the_op_and_its_block_are_saved_and_get_their_cause(files, op, units, cause, bad_step):
    failure = saved_failure(files, op, bad_step=bad_step)
    assert [each.name for each in failure.units] == units
    assert cause_of(failure) == cause


def test_the_weights_are_those_from_before_the_update(files):
    model = stack("root_of_zero")
    before = fail(model, files.logdir)
    block = file.load(files.diagnose()["origin"]["saved_unit"]).units[-1]
    assert model[1].a.weight.isnan().any()
    assert any(torch.equal(each, before["1.a.weight"]) for each in block.tensors)


def test_an_op_in_the_loss_is_saved_with_no_block(files):
    fail(stack("harmless"), files.logdir, loss_of=lambda out: out.square().sum(1).sqrt().mean())
    failure = file.load(files.diagnose()["origin"]["saved_unit"])
    assert failure.units[0].name == "sqrt"
    assert cause_of(failure) == "repeatable"


def test_a_block_that_was_given_an_infinite_gradient_is_not_the_one_that_failed(files):
    fail(stack("harmless"), files.logdir, loss_of=lambda out: Glitch.apply(out).sum())
    failure = file.load(files.diagnose()["origin"]["saved_unit"])
    assert [each.name for each in failure.units] == ["Glitch"]
    assert cause_of(failure) == "not_reproduced"


def test_a_compiled_layer_of_a_real_llama_is_replayed_and_gets_its_op(files):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=2, rms_norm_eps=0.0, pad_token_id=0, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model(torch.ones(1, 4).long(), output_hidden_states=True)  # It leaves hooks on the layers.
    for layer in model.model.layers:
        layer.compile(backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for step in range(3):
            tokens = torch.randint(1, 32, (2, 4)) * (step < 2)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    result = replay(files)
    assert (result["cause"], result["origin"]["op"]) == ("repeatable", "rsqrt")


def test_a_hook_that_has_changed_the_input_is_not_applied_again(files):
    model = stack("in_place")
    model[1].register_forward_pre_hook(lambda module, args: args[0] - 1)
    model[0].register_forward_hook(lambda module, args, output: output + 1)
    fail(model, files.logdir)
    assert cause_of(file.load(files.diagnose()["origin"]["saved_unit"])) == "repeatable"


def test_a_pass_with_no_backward_leaves_nothing_alive(files):
    class Memory(list):
        pass

    class Layer(Block):
        def forward(self, x, memory, features):
            for each in (memory, features):
                each.append(x := super().forward(x))
            return x

    class Model(torch.nn.Sequential):
        def forward(self, x, *lists):
            return self[1](self[0](x, *lists), *lists)

    layers = Model(Layer("harmless"), Layer("harmless"))
    with healthpill.watch(layers, torch.optim.SGD(layers.parameters(), 1), logdir=files.logdir):
        outputs = []
        for _ in range(5):
            memory, features = Memory(), []
            x = layers(torch.ones(2, 16), memory, features)
            outputs += map(weakref.ref, [memory, *features])
    del memory, features, x
    gc.collect()
    assert [each() for each in outputs] == [None] * 15


def test_tf32_as_it_is_set_today_is_saved(files):
    before, torch.backends.fp32_precision = torch.backends.fp32_precision, "tf32"
    try:
        assert saved_failure(files, "log_of_zero").backend_settings["fp32_precision"] == "tf32"
    finally:
        torch.backends.fp32_precision = before


def test_a_kernel_that_overwrites_its_input_unseen_needs_its_block(files):
    failure = saved_failure(files, "overwriting_kernel")
    causes = [experiments.examine(failure, each).cause for each in failure.units]
    assert causes == ["inconclusive", "repeatable"]


def test_a_backend_is_blamed_if_another_is_finite(files):
    failure = saved_failure(files, "attention_with_a_broken_backend")
    assert cause_of(failure) == "backend"


def test_another_kind_of_device_is_never_called_faulty(files):
    failure = saved_failure(files, "glitch")
    failure.card_model = "NVIDIA H100"
    assert cause_of(failure) == "inconclusive"


def test_what_does_not_fit_is_named_and_the_rest_is_saved(files, caplog):
    failure = saved_failure(files, "log_of_zero", save_bytes=2000)
    assert [each.name for each in failure.units] == ["log"]
    assert "The block was not saved: it needs --save_bytes 1MiB" in caplog.text


def test_a_failure_of_which_nothing_fits_is_inconclusive(files):
    saved_failure(files, "log_of_zero", save_bytes=100)
    result = replay(files)
    assert result["cause"] == "inconclusive"
    assert "needs --save_bytes" in result["doubts"][0]


def test_with_no_save_bytes_nothing_is_saved(files):
    fail(stack("log_of_zero"), files.logdir, save_bytes=0)
    assert not list(files.logdir.rglob("*.pt"))
    result = files.command("replay")
    assert (result.returncode, "nothing was saved" in result.stderr) == (2, True)


def test_a_job_that_fails_at_every_step_saves_only_a_few(files):
    model = stack("root_of_zero")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with healthpill.watch(model, optimizer, logdir=files.logdir, on_failure="skip"):
        for step in range(40):
            model(torch.randn(4, 16) * (step % 2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 1 <= len(list(files.logdir.rglob("*.unit.pt"))) <= 3


def test_the_report_ends_with_the_command_and_its_file_is_private(files, caplog):
    fail(stack("opaque_kernel"), files.logdir)
    path = Path(files.diagnose()["origin"]["saved_unit"])
    assert path.stat().st_mode & 0o077 == 0
    assert "healthpill replay --logdir" in caplog.text.strip().splitlines()[-1]
    command = files.command("diagnose").stdout.strip().splitlines()[-1].split()[2:]
    text = subprocess.run([HEALTHPILL, *command], capture_output=True, text=True).stdout
    assert "repeatable" in text
    assert "Abs.apply(h)" in text


def test_a_missing_or_damaged_file_gets_a_clear_message(files):
    fail(stack("log_of_zero"), files.logdir)
    path = Path(files.diagnose()["origin"]["saved_unit"])
    data = bytearray(path.read_bytes())
    data[data.rindex(file.load(path).units[0].tensors[0].numpy().tobytes())] ^= 1
    for damaged in (data, data[:100], b""):
        path.write_bytes(damaged)
        with pytest.raises(file.ReplayError, match="is damaged"):
            file.load(path)
    path.unlink()
    result = files.command("replay")
    assert result.returncode == 2
    assert result.stderr.startswith("healthpill: cannot read the saved failure")


def test_a_compiled_block_that_fails_eagerly_too_gets_its_op_and_line(files, tmp_path):
    model = stack("log_of_zero")
    model[1].compile(backend="aot_eager")
    fail(model, files.logdir)
    assert files.diagnose()["origin"]["op_output"] is None
    result = replay(files, "--script", tmp_path / "bug.py")
    assert (result["cause"], result["origin"]["op"]) == ("repeatable", "log")
    assert ".log()" in result["origin"]["source"]["text"]
    assert "NOT FINITE" in run_alone(tmp_path / "bug.py")


def test_a_derivative_that_had_no_hook_is_found_by_the_replay(files):
    fail(stack("wide_product"), files.logdir)
    assert files.diagnose()["origin"]["between"]
    origin = replay(files)["origin"]
    assert (origin["op"], origin["between"]) == ("backward of matmul", [])


def test_a_block_that_fails_only_when_compiled_blames_the_compiler(files, tmp_path):
    model = stack("safe_division")
    model[1] = torch.compile(model[1], backend=Block.without_epsilons)
    fail(model, files.logdir)
    assert replay(files, "--script", tmp_path / "bug.py")["cause"] == "compiler"
    assert "NOT FINITE" in run_alone(tmp_path / "bug.py")


PROGRAM = """
    import numpy as np
    import torch
    from torch import nn

    KEY = "secret"
    SCALE = 2.0

    @torch.library.custom_op("mine::magnitude", mutates_args=())
    def magnitude(x: torch.Tensor) -> torch.Tensor:
        return x.abs()

    def slope(ctx, gradient):
        x = ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(gradient.numpy() * SCALE * x / np.abs(SCALE * x))

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    magnitude.register_autograd(slope, setup_context=keep)

    class Abs(torch.autograd.Function):
        forward = staticmethod(lambda x: x.abs())
        setup_context = staticmethod(keep)

        @staticmethod
        def backward(ctx, gradient):
            return slope(ctx, gradient)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(16, 16, bias=False)

        def forward(self, x):
            return KERNEL(self.a(x))

    print("training")
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters())
    for step in range(5):
        net(torch.randn(4, 16) * (step != 3)).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("kernel", ["Abs.apply", "magnitude"])
def test_a_main_file_is_replayed_without_training_and_gives_a_script(files, tmp_path, kernel):
    program = tmp_path / "train.py"
    program.write_text(textwrap.dedent(PROGRAM).replace("KERNEL", kernel))
    command = [HEALTHPILL, "watch", "--logdir", files.logdir, "--", sys.executable, program]
    subprocess.run(command, check=True, capture_output=True)
    result = files.command("replay", "--script", tmp_path / "bug.py")
    assert (result.returncode, "repeatable" in result.stdout) == (0, True), result.stderr
    assert "training" not in result.stdout + result.stderr
    assert "NOT FINITE" in run_alone(tmp_path / "bug.py")
    assert "secret" not in (tmp_path / "bug.py").read_text()


def test_a_class_that_cannot_be_imported_is_named(files, tmp_path, monkeypatch):
    (tmp_path / "gone.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).abs().log_()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fail(__import__("gone").Net(16, 16, bias=False), files.logdir)
    os.remove(tmp_path / "gone.py")
    result = files.command("replay")
    assert result.returncode == 2
    assert "No module named 'gone'" in result.stderr
    assert "Traceback" not in result.stderr
