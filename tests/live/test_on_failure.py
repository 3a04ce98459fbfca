"""What a trainer says and does about its own failure."""

import copy
import math
import os
import pickle
import sys
import threading
import zlib

import pytest
import torch
from conftest import run, wait_until
from torch import nn
from torch_models import Net, batch, huge_at, mlp, same_weights, train

import healthpill


def reports(caplog):
    return [each.getMessage() for each in caplog.records if "went wrong" in each.getMessage()]


def spoil_gradient(parameter, steps, watcher):
    parameter.register_hook(
        lambda gradient: gradient * (math.nan if watcher._recorder.step in steps else 1)
    )


def test_the_log_has_the_diagnosis_once_while_training_goes_on_and_the_inputs_are_saved(
    files, caplog
):
    model, given = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with healthpill.watch(model, optimizer, logdir=files.logdir, on_failure=given.append):
        train(model, optimizer, 20, huge_at(15))
        wait_until(lambda: given)
        train(model, optimizer, 20)
    (report,), (diagnosis,) = reports(caplog), given
    origin = files.diagnose()["origin"]
    assert diagnosis["origin"] == origin
    assert origin["source"]["text"] in report
    assert origin["saved_inputs"] in report
    assert origin["saved_inputs"] in files.command("diagnose").stdout
    (call,) = torch.load(origin["saved_inputs"])
    assert torch.equal(call["input"], huge_at(15)(15))
    assert os.stat(origin["saved_inputs"]).st_mode & 0o077 == 0


def test_a_logdir_that_stalls_neither_stops_training_nor_hides_the_failure(
    files, monkeypatch, caplog
):
    mount = threading.Event()
    monkeypatch.setattr("healthpill._failure.disk._LONGEST_SECONDS", 0.2)
    monkeypatch.setattr(torch, "save", lambda *_: mount.wait())
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        train(model, optimizer, 20, huge_at(5))
    mount.set()
    (report,) = reports(caplog)
    assert "went wrong at step 5" in report
    assert "could not be saved: the logdir did not answer" in report


def test_saving_can_be_turned_off_also_for_a_watcher_of_the_programs_own(files):
    program = """if True:
        import healthpill, torch
        with healthpill.watch(model := torch.nn.Linear(1, 1)):
            model(torch.ones(1) / 0)"""
    for size, saved in (("0", 0), ("1 KiB", 1)):
        flags = ["--logdir", files.logdir, "--run", size, "--save_bytes", size]
        run("watch", *flags, "--", sys.executable, "-c", program)
        assert files.diagnose("--run", size)["verdict"] == "nonfinite"
        assert len(list(files.logdir.rglob("*.inputs.pt"))) == saved
        assert saved or not list(files.logdir.rglob("*.pt"))


def test_a_ranks_file_has_the_statements_that_it_names_and_no_other(files):
    secret = "not a real key, 4711"  # As many scripts have one.
    model = nn.Sequential(
        nn.Linear(4, 1),
    )
    with healthpill.watch(model, logdir=files.logdir):
        model(
            torch.full((4,), 0.125),
        )
    (path,) = files.logdir.rglob("*.pills")
    frames, batches = path.read_bytes(), b""
    while frames:
        end = 20 + int.from_bytes(frames[4:8], "little")
        frames, batches = frames[end:], batches + zlib.decompress(frames[20:end])
    assert b"torch.full((4,), 0.125)," in batches
    assert secret.encode() not in batches


def test_saved_inputs_are_those_from_before_a_buffer_is_refilled_and_are_bounded(files):
    model, buffer = Net(), batch(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with healthpill.watch(model, optimizer, logdir=files.logdir, save_bytes=2 * buffer.nbytes):
        for step in range(4):
            for data in (batch(10), batch(11), batch(12), buffer.copy_(huge_at(2)(step))):
                model(data).sum().backward()
            optimizer.step()
    first, second = torch.load(files.diagnose()["origin"]["saved_inputs"])
    assert torch.equal(first["input"], batch(12))
    assert torch.equal(second["input"], huge_at(2)(2))


def test_the_trainer_speaks_though_its_server_is_dead_and_its_function_fails(
    serve, caplog, monkeypatch
):
    monkeypatch.setattr("healthpill._recorder.FLUSH_SECONDS", 0.1)
    server, model = serve(), Net()
    server.kill()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with healthpill.watch(model, optimizer, server.address, on_failure=lambda _: 1 / 0):
        train(model, optimizer, 5, huge_at(3))
    (report,) = reports(caplog)
    assert " went wrong at step 3" in report.splitlines()[0]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("options", [{}, {"every": 3}, {"include": "^0$"}, {"ops": False}])
@pytest.mark.parametrize("has_closure", [False, True])
def test_raise_leaves_the_weights_as_they_were_before_the_bad_step(files, options, has_closure):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    watcher = healthpill.watch(
        model, optimizer, logdir=files.logdir, on_failure=" Raise", **options
    )
    spoil_gradient(model[0].weight, {4, 6}, watcher)

    def backward():
        optimizer.zero_grad()
        model(batch(0)).sum().backward()

    failures = {}
    with watcher:
        for step in range(8):
            before = copy.deepcopy(model)
            try:
                optimizer.step(backward) if has_closure else (backward(), optimizer.step())
            except healthpill.TrainingFailure as failure:
                failures[step] = pickle.loads(pickle.dumps(failure))
                assert same_weights(model, before)
        assert watcher.check()
    assert list(failures) == [4, 6]
    assert all(f"step {step}" in str(failure) for step, failure in failures.items())
    if "include" not in options:
        for origin in (files.diagnose()["origin"], failures[4].diagnosis["origin"]):
            assert (origin["step"], origin["tensor"]) == (4, "0.weight")


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skips_and_a_mask_are_no_failure_until_the_loss_stays_bad(files, caplog, fused):
    model = nn.Sequential(nn.Linear(8, 8), nn.Threshold(0, -math.inf), nn.Sigmoid())
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=fused),
        torch.amp.GradScaler("cpu"),
    )

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(model(batch(0)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    with healthpill.watch(model, logdir=files.logdir, on_failure="raise") as watcher:
        spoil_gradient(model[0].weight, {0, 1, 2, 3, 4, 7}, watcher)
        for factor in [1] * 9 + [math.nan, 1] + [math.nan] * 3:
            step(factor)
        assert not reports(caplog)
        assert not list(files.logdir.glob("*/*.pt"))
        with pytest.raises(healthpill.TrainingFailure, match="at step 11"):
            step(math.nan)
    assert files.diagnose()["skipped_steps"] == [0, 1, 2, 3, 4, 7, 9]


def test_a_failure_that_spares_the_gradients_raises_at_the_end_of_its_step(files, monkeypatch):
    monkeypatch.setenv("HEALTHPILL_ON_FAILURE", "raise")
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        train(model, optimizer, 3)
        model[0].weight.register_hook(lambda gradient: gradient + 1e21)
        with pytest.raises(healthpill.TrainingFailure, match=r"step 3.*exp_avg_sq"):
            train(model, optimizer, 1)


@pytest.mark.parametrize(
    ("is_finite", "bad_steps", "leaves", "failed_step"),
    [
        (torch.isfinite, {3}, True, 3),
        (lambda loss: math.isfinite(loss.item()), {3}, True, 3),
        (lambda loss: not loss.isnan(), range(3, 9), False, 3),
        (torch.isfinite, {3, 5}, False, None),
    ],
)
def test_a_loss_that_the_loop_gives_up_is_a_skipped_step(
    files, is_finite, bad_steps, leaves, failed_step
):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for step in range(9):
            loss = model(batch(0)).sum() * torch.tensor(-1.0 if step in bad_steps else 1.0).sqrt()
            if is_finite(loss):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            elif leaves:
                break
    report = files.diagnose()
    if failed_step is None:
        assert (report["verdict"], report["skipped_steps"], report["steps"]) == (
            "healthy",
            [3, 5],
            9,
        )
    else:
        assert (report["origin"]["step"], report["origin"]["op"]) == (failed_step, "sqrt")


def test_data_from_one_of_several_calls_is_not_blamed_on_another(files):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        train(model, optimizer, 2)
        model(torch.full((2, 8), math.nan)).sum().backward()
        optimizer.step()
    origin = files.diagnose()["origin"]
    assert (origin["tensor"], origin["source"]) == ("input", None)
