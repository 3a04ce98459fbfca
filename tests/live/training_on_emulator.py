"""PyTorch trainers whose tensors are reduced by the CUDA kernel, on the emulator.

test_emulated_gpu.py runs this. A fault ends a device for good, so each such test has its own.
"""

import math

from emulated import emulator, torch_on_gpu  # isort: split

import pytest
import torch
from count_calls import count_calls
from torch_models import Net, batch, huge_at, train

import diagnosis_score
import healthpill
import language_models
from reference import assert_pill_of


@pytest.fixture(autouse=True)
def patient_flushes(monkeypatch):
    """The emulator runs a kernel only when someone waits for it, and takes seconds for a step."""
    monkeypatch.setattr("healthpill._recorder.FLUSH_SECONDS", 120)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def test_gpt2_has_the_references_pills_and_its_fault_is_found(serve):
    server, job = serve(), language_models.gpt2("cpu", batch=8, is_tiny=True)
    planted, expected = "transformer.h.1.mlp.c_fc", {}

    def keep(name, module, inputs, output):
        expected[name, "activation"] = output.detach().clone()
        output.register_hook(lambda gradient: expected.update({(name, "gradient"): gradient}))

    for name, module in job.model.named_modules():
        if not list(module.children()):
            module.register_forward_hook(lambda *arguments, name=name: keep(name, *arguments))
    with torch_on_gpu(0), healthpill.watch(job.model, job.optimizer, server.address) as watcher:
        job.step()
        launches = emulator.launches()
        job.step()
        launches = emulator.launches() - launches
        for name, weight in job.model.named_parameters():
            expected[name, "weight"] = weight.detach().clone()
            expected[name, "gradient"] = expected[name, "local_gradient"] = weight.grad
        of_step_1 = dict(expected)
        assert watcher.check()
        job.model.get_submodule(planted).weight.data.fill_(3e38)
        job.step()
        assert not watcher.check()

    rows = server.pills("--step", "1")
    by_key = {(row["tensor"], row["role"]): row for row in rows}
    for key, tensor in of_step_1.items():
        assert_pill_of(tensor.float().numpy(), by_key[key])
    assert {row["device"] for row in rows if row["tensor"] != "learning_rate"} == {"cuda:0"}
    # All weights take one launch, all their gradients another, and an activation's ops one more.
    activations = sum(row["role"] == "activation" for row in rows)
    assert launches <= len(rows) - 2 * len(list(job.model.parameters())) + 2 + activations
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"]) == (2, planted)


@pytest.mark.parametrize(
    "name", ["forces_from_a_contact_potential", "missing_target_masked_too_late"]
)
def test_the_gpu_finds_the_op_that_the_cpu_finds(serve, name):
    server = serve()
    (program,) = (each for each in diagnosis_score.programs() if each.__name__ == name)

    def described(origin):
        return [origin[key] for key in ("step", "tensor", "source", "why")]

    on_cpu = diagnosis_score.origin_of(program, server)
    with torch_on_gpu(0):
        on_gpu = diagnosis_score.origin_of(program, server)
    assert on_gpu["device"] == "cuda:0"
    assert described(on_gpu) == described(on_cpu)
    assert on_gpu["rows"] in (on_cpu["rows"], [])


def test_check_delivers_a_bad_pill_that_the_gpu_owed(files, monkeypatch):
    monkeypatch.setattr("healthpill._link._PAUSE", 600)
    model = torch.nn.Linear(8, 8)
    with torch_on_gpu(0), healthpill.watch(model, sgd(model), logdir=files.logdir) as watcher:
        model(batch(0) * math.nan)
        assert watcher.check()
        assert [row["tensor"] for row in files.pills("--bad")] == ["input", "Linear"]


def test_raise_waits_for_the_gpu_and_keeps_the_weights(files):
    model = Net()
    optimizer = sgd(model)
    with torch_on_gpu(0), healthpill.watch(model, logdir=files.logdir, on_failure="raise"):
        with pytest.raises(healthpill.TrainingFailure, match=r"at step 2.*the log of a zero"):
            train(model, optimizer, 4, huge_at(2))
        assert all(weight.isfinite().all() for weight in model.parameters())


def test_ops_are_found_without_a_wait_for_the_gpu(serve):
    server, model = serve(), torch.nn.Linear(8, 8)
    optimizer = sgd(model)
    with torch_on_gpu(0), healthpill.watch(model, optimizer, server.address):
        emulator.hold(0, True)
        for step in range(3):
            target = torch.ones(4, 8)
            target[2] = step != 2
            (model(batch(0)[0, :1]) * target.log()).mean().backward()
            optimizer.step()
        emulator.hold(0, False)
        emulator.catch_up(0)
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["why"], origin["rows"]) == (2, "the log of a zero", [2])


def test_an_activation_costs_three_calls_and_one_is_on_the_stream(serve):
    assert count_calls(serve().address) == {"calls": 3, "stream_operations": 1}


def test_a_step_never_waits_for_the_gpu_and_its_state_follows_a_late_alarm(serve):
    server, model = serve(), Net()
    optimizer = torch.optim.Adam(model.parameters())
    with torch_on_gpu(0), healthpill.watch(model, optimizer, server.address) as watcher:
        emulator.hold(0, True)
        train(model, optimizer, 3, huge_at(2))
        emulator.hold(0, False)
        assert watcher.flush()
        train(model, optimizer, 1)
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"]) == (2, "log")
    assert {row["step"] for row in server.pills("--role", "optimizer")} == {0, 3}


def test_a_hung_gpu_costs_only_the_pills_that_it_still_owes(serve, monkeypatch):
    monkeypatch.setattr("healthpill._recorder.FLUSH_SECONDS", 2)
    server, model = serve(), Net()
    with torch_on_gpu(0), healthpill.watch(model, sgd(model), server.address):
        output = model(batch(0) * 1000)
        emulator.catch_up(0)
        emulator.hold(0, True)
        output.sum().backward()
    emulator.hold(0, False)
    assert server.diagnose()["origin"]["tensor"] == "log"
    assert "never finished" in server.command("runs").stdout


def test_a_capture_is_left_alone_and_named(serve):
    server, model, stream = serve(), Net(), emulator.new_stream(0)
    with torch_on_gpu(0, stream), healthpill.watch(model, sgd(model), server.address):
        emulator.begin_capture(stream)
        model(batch(0))
    assert ["CUDA graph" in spot for spot in server.diagnose()["blind_spots"]] == [True]


def test_pills_from_before_a_device_side_assert_are_sent_even_if_held_back(serve, monkeypatch):
    server, model = serve(), Net()
    optimizer = sgd(model)

    def broken_ops(tensor):
        raise RuntimeError("device-side assert triggered")

    def crash():
        with healthpill.watch(model, optimizer, server.address, send_every=100) as watcher:
            train(model, optimizer, 3)
            output = model(batch(0) * math.nan)
            emulator.fail_an_assert(1)
            monkeypatch.setattr("healthpill._torch.fallback.reduce", broken_ops)
            output.sum().backward()
            assert watcher.check() is False
            raise RuntimeError("CUDA error")

    with torch_on_gpu(1), pytest.raises(RuntimeError, match="CUDA error"):
        crash()
    report = server.diagnose()
    assert (report["origin"]["step"], report["origin"]["tensor"], report["steps"]) == (
        3,
        "input",
        4,
    )
    assert "device-side assert" in server.command("runs").stdout


def test_a_card_that_fails_its_known_answers_gets_pytorchs_ops_and_one_line(serve, caplog):
    emulator.miscalculate(2)
    server, model = serve(), Net()
    optimizer = sgd(model)
    with torch_on_gpu(2), healthpill.watch(model, optimizer, server.address) as watcher:
        train(model, optimizer, 2)
        assert watcher.check()
        train(model, optimizer, 1, huge_at(0))
    report = server.diagnose()
    assert (report["origin"]["step"], report["origin"]["tensor"], report["rejects"]) == (
        2,
        "log",
        0,
    )
    assert_pill_of(batch(1), server.pills("--step", "1", "--tensor", "^input$")[0])
    line, failure = caplog.messages
    assert "disagrees with the CPU" in line
    assert "went wrong at step 2" in failure
    assert "slower" in line
