"""on_failure="skip" leaves a bad update out."""

import copy
import functools
import logging

import pytest
import torch
from replayed_models import LATE, stack

import healthpill


def train(model, optimizer, steps, bad_steps, use_closure=False):
    for step in steps:
        x = torch.randn(4, 16, generator=torch.Generator().manual_seed(step))
        x[2] *= step not in bad_steps

        def closure(x=x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        optimizer.step(closure) if use_closure else (closure(), optimizer.step())


@pytest.mark.parametrize("op", ["log_of_zero", "root_of_zero"])
@pytest.mark.parametrize("use_closure", [False, True])
def test_the_run_is_as_if_the_bad_batches_had_never_come(files, caplog, op, use_closure):
    model, bad = stack(op), {5, *range(LATE, LATE + 6), LATE + 9}
    twin = copy.deepcopy(model)
    optimizer, twins = (torch.optim.AdamW(each.parameters()) for each in (model, twin))
    with healthpill.watch(model, optimizer, logdir=files.logdir, on_failure="skip") as watcher:
        train(model, optimizer, range(LATE + 10), bad, use_closure)
        assert watcher.check()
    train(twin, twins, [each for each in range(LATE + 10) if each not in bad], bad, use_closure)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))

    diagnosis = files.diagnose()
    assert (diagnosis["verdict"], diagnosis["skipped_steps"]) == ("healthy", sorted(bad))
    assert "the update of step 5 was skipped" in caplog.text
    assert "h.square().sum(1" in caplog.text
    assert all(each.levelno < logging.ERROR for each in caplog.records)
    origin = files.diagnose("--step", str(LATE))["origin"]
    assert origin["op"] == {"log_of_zero": "log", "root_of_zero": "backward of sqrt"}[op]
    assert origin["saved_unit"]


def test_ten_in_a_row_raise_and_are_a_failure(files):
    model = stack("root_of_zero")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with healthpill.watch(model, optimizer, logdir=files.logdir, on_failure="skip"):
        train(model, optimizer, range(12), range(3, 99))
        with pytest.raises(healthpill.TrainingFailure, match="step 3"):
            train(model, optimizer, [12], [12])
    assert all(each.isfinite().all() for each in model.parameters())
    origin = files.diagnose()["origin"]
    assert (origin["step"], origin["op"]) == (3, "backward of sqrt")


def test_a_step_that_is_not_watched_is_skipped_too(files):
    model = stack("root_of_zero")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with healthpill.watch(model, optimizer, logdir=files.logdir, on_failure="skip", every=4):
        train(model, optimizer, range(9), [2])
    assert all(each.isfinite().all() for each in model.parameters())
    assert files.diagnose()["verdict"] == "healthy"


class Careless(torch.optim.SGD):
    """It takes for granted that each parameter has a gradient, also after its base has stepped."""

    def step(self):
        super().step()
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.99).sub_(1e-3 * each.grad)


@pytest.mark.parametrize("is_scheduler_first", [False, True])
def test_no_part_of_an_optimizers_step_runs(files, is_scheduler_first):
    model = stack("root_of_zero")
    optimizer = Careless(model.parameters(), 1e-3)
    schedule = functools.partial(torch.optim.lr_scheduler.ConstantLR, optimizer)
    scheduler = is_scheduler_first and schedule()
    with healthpill.watch(model, optimizer, logdir=files.logdir, on_failure="skip"):
        scheduler = scheduler or schedule()
        train(model, optimizer, range(3), [])
        before = copy.deepcopy(model)
        train(model, optimizer, [3], [3])
        assert all(map(torch.equal, model.parameters(), before.parameters()))
    train(model, optimizer, [4], [])
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_an_optimizer_that_is_found_in_a_bad_first_step_skips_it(files):
    model = stack("root_of_zero")
    before = copy.deepcopy(model)
    with healthpill.watch(model, logdir=files.logdir, on_failure="skip"):
        train(model, torch.optim.AdamW(model.parameters()), [0], [0])
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_optimizers_that_share_a_backward_pass_skip_together(files):
    model = stack("root_of_zero")
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model[2], model[:2])]
    with healthpill.watch(model, optimizers, logdir=files.logdir, on_failure="skip"):
        for step in range(3):
            before = copy.deepcopy(model)
            model.zero_grad()
            (model(torch.randn(4, 16) * (step != 1)) - 1).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            unchanged = set(map(torch.equal, model.parameters(), before.parameters()))
            assert unchanged == {step == 1}


def test_ten_in_a_row_are_a_failure_although_no_pill_shows_them(files):
    model = stack("root_of_zero")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    watcher = healthpill.watch(
        model, optimizer, logdir=files.logdir, on_failure="skip", include="^2"
    )
    with watcher, pytest.raises(healthpill.TrainingFailure, match="in a row"):
        train(model, optimizer, range(20), range(3, 99))
    diagnosis = files.diagnose()
    assert (diagnosis["verdict"], diagnosis["origin"]["step"]) == ("nonfinite", 3)
