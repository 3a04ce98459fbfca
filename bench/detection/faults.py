"""Bugs to plant in a PyTorch job.

Each changes the job from step `at` on, and returns the check that it had its effect.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from detection import checks
from detection.checks import require_above, require_below
from detection.loop import Batch, Check, Job

FLOAT16 = torch.finfo(torch.float16)


def _once(job: Job, at: int, action: Callable[[], object]) -> None:
    def hook() -> None:
        if job.step == at:
            with torch.no_grad():
                action()

    job.before_step.append(hook)


def _scale_rate(job: Job, factor: Callable[[int], float]) -> None:
    schedule = job.schedule
    job.schedule = lambda step: schedule(step) * factor(step)


def _change_batches(job: Job, steps: range, change: Callable[[Batch], Batch]) -> None:
    batch = job.batch
    job.batch = lambda: change(batch()) if job.step in steps else batch()


def _output_peaks(job: Job, layer: str) -> dict[int, float]:
    """Fills with the largest magnitude in the layer's output, by step."""
    peaks = {}

    def hook(module: nn.Module, inputs: Any, output: Tensor) -> None:
        peaks[job.step] = float(abs(output.detach().numpy()).max())

    job.model.get_submodule(layer).register_forward_hook(hook)
    return peaks


def _gradient_peaks(job: Job, layer: str) -> dict[int, float]:
    """Fills with the largest magnitude in the gradient of the layer's weight, by step."""
    peaks = {}

    def hook(gradient: Tensor) -> None:
        peaks[job.step] = float(abs(gradient.numpy()).max())

    job.model.get_submodule(layer).weight.register_hook(hook)
    return peaks


def _stays_put(job: Job, at: int, layer: str) -> Check:
    weight = job.model.get_submodule(layer).weight
    before = weight.detach().clone()
    _once(job, at, lambda: before.copy_(weight))
    return lambda _: require_below(f"{layer}'s change", (weight - before).abs().max().item(), 1e-30)


def _take_from_optimizer(job: Job, layer: str) -> list[Tensor]:
    taken = list(job.model.get_submodule(layer).parameters())
    (group,) = job.optimizer.param_groups
    group["params"] = [each for each in group["params"] if all(each is not t for t in taken)]
    return taken


def _own_group(job: Job, layer: str) -> Any:
    job.optimizer.add_param_group({"params": _take_from_optimizer(job, layer)})
    return job.optimizer.param_groups[-1]


def rate_jump(job: Job, at: int, factor: float) -> Check:
    """A run resumes with the wrong learning rate."""
    _scale_rate(job, lambda step: factor if step >= at else 1)
    return lambda losses: checks.require_divergence(losses, at)


def endless_warmup(job: Job, at: int, factor: float) -> Check:
    """The warm-up goes on past a good rate, to `factor` times as much."""
    _scale_rate(job, lambda step: factor ** max(0, (step - at) / (job.steps - at)))
    return lambda losses: checks.require_divergence(losses, at)


def rate_burst(job: Job, at: int, factor: float) -> Check:
    """The schedule is wrong for two steps."""
    _scale_rate(job, lambda step: factor if at <= step < at + 2 else 1)
    return lambda losses: checks.require_recovered_spike(losses, at)


def explosion_at_start(job: Job, at: int) -> Check:
    """The learning rate is far too high from the first step."""
    _scale_rate(job, lambda step: 200)
    return lambda losses: require_above("the third loss", losses[2], 1e4 * losses[0])


def tiny_rate(job: Job, at: int) -> Check:
    """The learning rate's exponent is mistyped."""
    _scale_rate(job, lambda step: 1e-4)
    return checks.require_no_progress


def runaway_layer(job: Job, at: int, layer: str) -> Check:
    """One layer's learning rate keeps rising, from a schedule that compounds."""
    group = _own_group(job, layer)
    job.before_step.append(lambda: group.update(lr=group["lr"] * 1.12 ** max(0, job.step - at)))
    return lambda losses: checks.require_divergence(losses, at)


def negative_decay(job: Job, at: int, layer: str) -> Check:
    """A hand-written weight decay has the wrong sign. A norm hides that from the loss."""
    weight = job.model.get_submodule(layer).weight
    first_norm = weight.norm().item()

    def decay() -> None:
        if job.step >= at:
            with torch.no_grad():
                weight.mul_(1.12)

    job.before_step.append(decay)
    return lambda _: require_above(f"{layer}'s growth", weight.norm().item() / first_norm, 1000)


def garbled_text(job: Job, at: int) -> Check:
    """One batch is binary data."""
    _change_batches(job, range(at, at + 1), lambda batch: tuple(map(_random_tokens, batch)))
    return lambda losses: checks.require_recovered_spike(losses, at)


def _random_tokens(like: Tensor) -> Tensor:
    return torch.randint_like(like, 128)


def wrong_units(job: Job, at: int) -> Check:
    """One batch's inputs are ten times too large."""
    _change_batches(job, range(at, at + 1), lambda batch: (10 * batch[0], *batch[1:]))
    return lambda losses: checks.require_recovered_spike(losses, at)


def unnormalized_batch(job: Job, at: int, layer: str) -> Check:
    """One batch holds raw 16-bit readings."""
    _change_batches(job, range(at, at + 1), lambda batch: (30_000 * batch[0], *batch[1:]))
    peaks = _output_peaks(job, layer)
    return lambda _: require_above(f"{layer}'s peak", peaks[at], 1000 * peaks[at - 1])


def stuck_loader(job: Job, at: int) -> Check:
    """The loader is started again for each step, and so gives its first batch for ever."""
    first = job.batch()
    _change_batches(job, range(at, job.steps), lambda _: tuple(part.clone() for part in first))
    return lambda losses: require_below(
        "the loss on the memorized batch", losses[-1], checks.level_before(losses, at)
    )


def shuffled_labels(job: Job, at: int) -> Check:
    """Inputs and labels are shuffled apart."""

    def shuffle(batch: Batch) -> Batch:
        *inputs, labels = batch
        return *inputs, labels[torch.randperm(len(labels))]

    _change_batches(job, range(job.steps), shuffle)
    return checks.require_no_progress


def double_softmax(job: Job, at: int) -> Check:
    """The model ends in a softmax, and the loss expects logits. That puts a floor under it."""
    job.model = nn.Sequential(job.model, nn.Softmax(-1))
    return lambda losses: require_above("the lowest loss", min(losses), 0.7)


def sigmoid_output(job: Job, at: int) -> Check:
    """A regression ends in a sigmoid, and half of its targets are negative."""
    job.model.append(nn.Sigmoid())
    return lambda losses: require_above("the final loss", checks.final_level(losses), 0.15)


def left_out_of_optimizer(job: Job, at: int, layer: str) -> Check:
    """A layer is replaced after the optimizer was made."""
    _take_from_optimizer(job, layer)
    return _stays_put(job, at, layer)


def detached_output(job: Job, at: int, layer: str) -> Check:
    """A layer's output is detached, so its weights get no gradient."""
    job.model.get_submodule(layer).register_forward_hook(lambda _, __, output: output.detach())
    return _stays_put(job, at, layer)


def zero_rate(job: Job, at: int, layer: str) -> Check:
    """One parameter group's learning rate is set to zero."""
    group = _own_group(job, layer)
    job.before_step.append(lambda: group.update(lr=0.0 if job.step >= at else group["lr"]))
    return _stays_put(job, at, layer)


def no_zero_grad(job: Job, at: int) -> Check:
    """The loop stops clearing the gradients."""
    _once(job, at, lambda: setattr(job, "zero_grad", "never"))
    weight = next(job.model.parameters())
    return lambda _: require_above("the gradient left over", weight.grad.norm().item(), 0)


def bfloat16_weights(job: Job, at: int, layer: str) -> Check:
    """The weights themselves are cast, with a rate too low to move a norm's weight from 1."""
    job.model.bfloat16()
    job.autocast = None
    job.optimizer.param_groups[0]["lr"] = 5e-4
    return _stays_put(job, at, layer)


def no_loss_scale(job: Job, at: int, layer: str) -> Check:
    """float16 has no scaler, and the mean loss is divided by a global token count as well."""
    criterion = job.criterion
    job.scaler = None
    job.criterion = lambda output, target: criterion(output, target) / 16_384
    peaks = _gradient_peaks(job, layer)
    return lambda _: require_below("the largest gradient", max(peaks.values()), FLOAT16.tiny)


class Clamped(nn.Module):
    """Keeps a float16 layer's output finite, as T5 does."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).clamp(1000 - FLOAT16.max, FLOAT16.max - 1000)


def clamped_overflow(job: Job, at: int, layer: str) -> Check:
    """A feed-forward layer is given weights that suit bfloat16's range, and a clamp hides it."""
    mlp = job.model.get_submodule(layer)
    job.model.set_submodule(layer, Clamped(mlp))
    _once(job, at, lambda: [linear.weight.mul_(400) for linear in (mlp[0], mlp[2])])
    peaks = _output_peaks(job, layer)
    return lambda _: require_above(f"{layer}'s peak", peaks[job.step], 0.98 * FLOAT16.max)


def dead_relu(job: Job, at: int, layer: str, relu: str) -> Check:
    """One bad update throws the biases before a ReLU far below zero."""
    _once(job, at, lambda: job.model.get_submodule(layer).bias.sub_(30))
    peaks = _output_peaks(job, relu)
    return lambda _: require_below(f"{relu}'s peak", peaks[job.step], 1e-30)


def _gradient_vanishes(job: Job, at: int, layer: str) -> Check:
    peaks = _gradient_peaks(job, layer)
    return lambda _: require_below(f"{layer}'s gradient", peaks[job.step], 1e-6 * peaks[at - 1])


def saturated_tanh(job: Job, at: int, layer: str) -> Check:
    """One bad update throws the biases before a tanh far out on its flat part."""
    _once(job, at, lambda: job.model.get_submodule(layer).bias.add_(30))
    return _gradient_vanishes(job, at, layer)


def closed_gate(job: Job, at: int, layer: str) -> Check:
    """A branch's scale is annealed to next to nothing."""

    def gate(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output * 0.1 ** min(12, max(0, job.step - at + 1))

    job.model.get_submodule(layer).register_forward_hook(gate)
    return _gradient_vanishes(job, at, layer)
