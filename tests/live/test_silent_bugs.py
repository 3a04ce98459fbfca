"""Training that is broken without a NaN, beside healthy training that looks like it."""

import dataclasses
from collections.abc import Callable

import pytest
import torch
from conftest import wait_until
from torch import nn
from torch.nn import functional

import healthpill


def nothing(*_):
    pass


@dataclasses.dataclass
class Job:
    """A small classifier. `prepare` and `before_step` change it to plant a fault."""

    steps: int = 30
    prepare: Callable = nothing
    before_step: Callable = nothing
    criterion: Callable = functional.cross_entropy
    clear: Callable = torch.optim.Optimizer.zero_grad
    autocast: torch.dtype | None = None
    has_scaler: bool = False
    microbatches: int = 1

    def train(self, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4))
        self.parameters = self.model.parameters
        self.prepare(self)
        self.optimizer = torch.optim.Adam(self.parameters(), 1e-3 if self.steps < 100 else 1e-2)
        scaler = torch.amp.GradScaler("cpu", 2.0**24, enabled=self.has_scaler)
        with healthpill.watch(self.model, self.optimizer, scaler=scaler, **options):
            for step in range(self.steps):
                self.step = step
                self.x = torch.randn(32, 8)
                self.labels = self.x[:, :4].argmax(1)
                self.before_step(self)
                for x, labels in zip(
                    self.x.chunk(self.microbatches),
                    self.labels.chunk(self.microbatches),
                    strict=True,
                ):
                    with torch.autocast("cpu", self.autocast, enabled=bool(self.autocast)):
                        output = self.model(x.to(self.model[0].weight.dtype))
                    scaler.scale(self.criterion(output.float(), labels)).backward()
                scaler.step(self.optimizer)
                scaler.update()
                self.clear(self.optimizer)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.experts[self.calls == 3](x)


def at(step, change):
    return lambda job: change(job) if job.step >= step else None


def set_rate(rate):
    return lambda job: job.optimizer.param_groups[0].update(lr=rate(job))


def repeat_batch(job):
    job.x = torch.arange(256.0).sin().view(32, 8)
    job.labels = job.x[:, :4].argmax(1)


def tiny_loss(output, labels):
    return 1e-5 * functional.cross_entropy(output, labels)


def clear_data(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad.data.zero_()


def shuffle_labels(job):
    job.labels = job.labels[torch.randperm(32)]


def pretend_to_load(job):
    for weight in job.model.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight) ** 3)


def freeze_body(job):
    job.model[0].requires_grad_(False)


# The first warning's kind, tensor and step, and the job.
FAULTS = {
    "left out": (
        ("untrained_weight", "3.weight", 0),
        Job(prepare=lambda job: setattr(job, "parameters", job.model[:3].parameters)),
    ),
    "detached": (
        ("untrained_weight", "0.weight", 0),
        Job(prepare=lambda job: job.model.insert(1, Apply(torch.detach))),
    ),
    "never cleared": (("stale_gradient", "3.bias", 1), Job(clear=nothing, microbatches=2)),
    "bfloat16": (("lost_update", "1.weight", 0), Job(prepare=lambda job: job.model.bfloat16())),
    "rate of 0": (("frozen_weight", "0.weight", 9), Job(before_step=at(10, set_rate(lambda _: 0)))),
    "never moved": (("frozen_weight", "0.weight", 0), Job(before_step=set_rate(lambda _: 0))),
    "no scaler": (("underflow", "Sequential", 0), Job(autocast=torch.float16, criterion=tiny_loss)),
    "clamped": (
        ("saturation", "1", 0),
        Job(
            autocast=torch.float16,
            prepare=lambda job: job.model.insert(1, Apply(lambda x: (x * 6e4).clamp(-64e3, 64e3))),
        ),
    ),
    "dead": (
        ("dead_activation", "2", 10),
        Job(before_step=at(10, lambda job: job.model[1].bias.data.fill_(-9))),
    ),
    "constant": (
        ("dead_activation", "4", 0),
        Job(
            prepare=lambda job: job.model.append(Apply(lambda x: x[..., None].softmax(-1)[..., 0]))
        ),
    ),
    "stuck loader": (("repeated_batch", "input", 10), Job(before_step=at(10, repeat_batch))),
    "softmax twice": (
        ("target_mismatch", "loss", 0),
        Job(criterion=lambda output, labels: functional.cross_entropy(output.softmax(1), labels)),
    ),
    "no log": (("target_mismatch", "loss", 0), Job(criterion=functional.nll_loss)),
    "out of reach": (
        ("target_mismatch", "loss", 0),
        Job(
            criterion=lambda output, labels: functional.mse_loss(
                output.sigmoid()[:, 0], labels * 1.0
            )
        ),
    ),
    "wrong labels": (("no_progress", "loss", 0), Job(130, before_step=shuffle_labels)),
    "bad batch": (
        ("loss_spike", "input", 70),
        Job(100, before_step=lambda job: job.step == 70 and job.x.mul_(-9)),
    ),
}

HEALTHY = {
    "frozen": Job(prepare=freeze_body),
    "rare experts": Job(60, prepare=lambda job: job.model.append(Experts())),
    "accumulation": Job(microbatches=4),
    "cleared in place": Job(clear=lambda optimizer: optimizer.zero_grad(set_to_none=False)),
    "cleared through .data": Job(clear=clear_data),
    "mixed precision": Job(autocast=torch.bfloat16),
    "a scaler": Job(autocast=torch.float16, criterion=tiny_loss, has_scaler=True),
    "a schedule's end": Job(60, before_step=set_rate(lambda job: 1e-3 * max(0, 1 - job.step / 50))),
    "full batch": Job(before_step=repeat_batch),
    "label smoothing": Job(criterion=nn.CrossEntropyLoss(label_smoothing=0.1)),
    "a short run": Job(before_step=shuffle_labels),
    "fine-tuning": Job(130, pretend_to_load, shuffle_labels),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_the_first_warning(files, name):
    expected, job = FAULTS[name]
    job.train(logdir=files.logdir)
    diagnosis = files.diagnose()
    first = diagnosis["warnings"][0]
    assert (first["kind"], first["tensor"], first["step"]) == expected
    assert (
        f"is healthy, with {len(diagnosis['warnings'])} warning" in diagnosis["report"]["headline"]
    )


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_training_gets_no_warning(files, name):
    HEALTHY[name].train(logdir=files.logdir)
    diagnosis = files.diagnose()
    assert (diagnosis["verdict"], diagnosis["warnings"]) == ("healthy", [])


def test_a_fault_in_steps_that_are_held_back_is_found(files):
    FAULTS["never cleared"][1].train(logdir=files.logdir, send_every=10)
    assert files.diagnose()["warnings"][0]["kind"] == "stale_gradient"


def test_an_optimizer_that_never_steps_is_found(files):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
    (warning,) = files.diagnose()["warnings"]
    assert warning["kind"] == "untrained_weight"
    assert "20 times, and no update ever followed" in warning["message"]


def test_a_model_of_a_few_units_that_learns_nothing_is_found(files):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Sigmoid(), nn.Linear(4, 1), nn.Sigmoid())
    nn.init.zeros_(model[0].bias)  # As Keras does.
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for _ in range(130):
            optimizer.zero_grad()
            functional.l1_loss(model(x), x.sum(1, keepdim=True) % 2).backward()
            optimizer.step()
    assert [each["kind"] for each in files.diagnose()["warnings"]] == ["no_progress"]


def test_effects_are_listed_under_their_cause(files):
    FAULTS["dead"][1].train(logdir=files.logdir)
    causes = {each["kind"]: each["cause"] for each in files.diagnose()["warnings"]}
    assert (causes["dead_activation"], causes["vanished_gradient"]) == (None, "dead_activation")


def diverging():
    return Job(160, before_step=at(100, set_rate(lambda _: 30.0)))


@pytest.mark.parametrize("send_every", [1, 1000])
def test_a_divergence_is_raised_and_its_run_up_is_stored(files, send_every):
    job = diverging()
    with pytest.raises(healthpill.TrainingFailure, match="diverged at step 100") as failure:
        job.train(logdir=files.logdir, on_failure="raise", send_every=send_every)
    assert files.command("diagnose").returncode == 1
    for diagnosis in (failure.value.diagnosis, files.diagnose()):
        assert diagnosis["origin"]["why"] == "the learning rate jumped from 0.01 to 30"
        assert diagnosis["divergence"]["last_well_step"] == 99
        assert diagnosis["divergence"]["found_step"] == job.step


def test_the_trainer_and_the_server_each_report_a_divergence_once(serve, caplog):
    server, given = serve(), []
    diverging().train(address=server.address, on_failure=given.append)
    wait_until(lambda: "diverged at step 100" in server.log())
    assert [each["verdict"] for each in given] == ["diverged"]
    assert caplog.text.count("diverged at step") == server.log().count("diverged at step") == 1


@pytest.mark.parametrize(("seeds", "kinds"), [((0, 1), []), ((0, 0), ["same_data"])])
def test_replicas_that_get_the_same_batches_are_found(files, seeds, kinds):
    for rank, seed in enumerate(seeds):
        torch.manual_seed(seed)
        with healthpill.Client(logdir=files.logdir, run="job", rank=rank) as client:
            for step in range(12):
                client.log(step, {"batch": torch.randn(8, 4), "params": torch.arange(4.0) + step})
    assert [each["kind"] for each in files.diagnose()["warnings"]] == kinds
