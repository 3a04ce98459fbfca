"""Data-parallel jobs, and the bugs that only those can have."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from detection import tabular, text
from detection.checks import require_above, require_below
from detection.loop import Check, Job, loss_below


def _seed_by_rank() -> None:
    """Comes after the model is made, so that ranks differ only in their data."""
    torch.manual_seed(1000 * (torch.initial_seed() + 1) + dist.get_rank())


def _replicated(job: Job) -> Job:
    job.model = DistributedDataParallel(job.model)
    job.steps = 150
    _seed_by_rank()
    return job


def ddp_classifier() -> Job:
    return _replicated(tabular.classifier())


def ddp_lstm() -> Job:
    return _replicated(text.lstm())


def fsdp_decoder() -> Job:
    model = text.decoder(depth=1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    _seed_by_rank()
    check = loss_below(text.LEARNED_LOSS)
    return Job(model, optimizer, text.next_characters, text.token_loss, 150, check)


def _spread_over_ranks(tensor: torch.Tensor) -> float:
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, tensor.detach().contiguous())
    return float((copies[0] - copies[1]).abs().max())


def _replicas_differ(job: Job) -> Check:
    weight = next(job.model.parameters())
    return lambda _: require_above("the replicas' difference", _spread_over_ranks(weight), 1e-3)


def same_seed(job: Job, at: int) -> Check:
    """Every rank's sampler has the same seed."""
    torch.manual_seed(torch.initial_seed() - dist.get_rank())
    return lambda _: require_below("the inputs' spread", _spread_over_ranks(job.batch()[0]), 1e-30)


def no_sync(job: Job, at: int) -> Check:
    """The job enters `no_sync`, and never leaves."""

    def hook() -> None:
        job.model.require_backward_grad_sync = job.step < at

    job.before_step.append(hook)
    return _replicas_differ(job)


def decay_on_one_rank(job: Job, at: int) -> Check:
    """The scheduler is stepped under `if rank == 0`."""
    if dist.get_rank() == 0:
        job.schedule = lambda step: 0.3 if step >= at else 1
    return _replicas_differ(job)
