"""PyTorch's own ways to split a model: FSDP1, tensor parallelism and pipelines."""

import contextlib

import torch
import torch.distributed as dist
from scenarios import LATE, STEPS, Block, Net, Root, batch, begin, expect, loss_of, plant, tell
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import healthpill
from healthpill._torch import agreement


def fsdp1(use_orig_params):
    model = FullyShardedDataParallel(
        Net(),
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        use_orig_params=use_orig_params,
    )
    return model, lambda step: loss_of(model, batch(step)).backward()


def tensor_parallel(keeps_dtensors):
    model, local = Net(), {"use_local_output": not keeps_dtensors}
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(**local), "down": RowwiseParallel()})
    return model, lambda step: loss_of(model, batch(step, shared=True)).backward()


class Sum(torch.autograd.Function):
    """As a hand-written row-parallel layer has."""

    @staticmethod
    def forward(context, x):
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient


class RowParallel(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(10, 10) / (10 + dist.get_rank()))

    def forward(self, x):
        return Sum.apply(x * self.factor * self.factor @ self.weight)


def pipeline(schedule):
    # The second rank has the root that fails, and with two stages each, the last stage too.
    count = 2 if schedule is pipelining.ScheduleInterleaved1F1B else 1
    model = nn.ModuleList(Block() for _ in range(count))
    stages = [
        pipelining.PipelineStage(part, 2 * i + dist.get_rank(), 2 * count, torch.device("cpu"))
        for i, part in enumerate(model)
    ]
    run = schedule(stages if count > 1 else stages[0], 2, loss_fn=nn.functional.mse_loss).step

    def step(number):
        x = batch(number, shared=True)
        return run(x) if dist.get_rank() == 0 else run(target=x)

    return model, step


def train(run, make, steps, bad_step=None, state=None, watch=None):
    begin(run)
    model, backward = make()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False)
    if state:
        optimizer.load_state_dict(state)
    with watch(model) if watch else contextlib.nullcontext() as watcher:
        try:
            for step in steps:
                plant(step, bad_step)
                optimizer.zero_grad()
                backward(step)
                optimizer.step()
        except healthpill.TrainingFailure as failure:
            facts = {"raised": failure.diagnosis["origin"]["op"], "stayed_sound": watcher.check()}
            weight = max(model.parameters(), key=torch.numel).data
            (weight.to_local() if hasattr(weight, "to_local") else weight).view(-1)[0] = torch.nan
            tell(run, was_sound=True, is_sound=watcher.check(), **facts)
    return model, optimizer


def overflow_before_a_collective():
    begin("collective")
    model = nn.Sequential(nn.Tanh(), RowParallel(), nn.Linear(10, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        model[1].factor = 1e30 if (step, dist.get_rank()) == (3, 1) else 1.0
        optimizer.zero_grad()
        loss_of(model, batch(step, shared=True)).backward()
        optimizer.step()


def fsdp2(run, **options):
    begin(run)
    model = Net()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, healthpill.watch(model, optimizer, **options)


def fault_in_the_backward_pass_of_fsdp2():
    model, optimizer, watcher = fsdp2("fsdp2-backward")
    with watcher:
        for step in range(LATE + 2):
            x = batch(step)
            if step == LATE:  # The first block's root gets zeros.
                Root.offset = 0.0
                with torch.no_grad():
                    model.blocks[0].up.bias.zero_()
                x[1] *= dist.get_rank() == 0
            optimizer.zero_grad()
            loss_of(model, x).backward()
            optimizer.step()


def one_shard_is_bad(run, on_failure):
    """Only rank 1's share of one gradient is."""
    model, optimizer, watcher = fsdp2(run, on_failure=on_failure)
    has_raised = False
    with watcher:
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            if (step, dist.get_rank()) == (2, 1):
                model.blocks[0].up.weight.grad.to_local().numpy()[0] = float("nan")
            before = [each.to_local().clone() for each in model.parameters()]
            try:
                optimizer.step()
            except healthpill.TrainingFailure:
                has_raised = True
    after = (each.to_local() for each in model.parameters())
    tell(run, has_raised=has_raised, is_unchanged=all(map(torch.equal, before, after)))


def only_one_rank_skips():
    begin("lonely")
    agreement._HANDSHAKE_SECONDS = 0.5
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.AdamW(model.parameters())
    with healthpill.watch(model, optimizer, on_failure="report" if dist.get_rank() else "skip"):
        for step in range(3):
            loss_of(model, batch(step)).backward()
            optimizer.step()


dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2,))
torch.use_deterministic_algorithms(True)  # So that torch.empty is all NaN.
for name, make in {
    "fsdp1": lambda: fsdp1(use_orig_params=True),
    "fsdp1-flat": lambda: fsdp1(use_orig_params=False),
    "tensor": lambda: tensor_parallel(keeps_dtensors=False),
    "dtensor": lambda: tensor_parallel(keeps_dtensors=True),
    "pipeline": lambda: pipeline(pipelining.Schedule1F1B),
    "interleaved": lambda: pipeline(pipelining.ScheduleInterleaved1F1B),
}.items():
    model, optimizer = train(name, make, range(STEPS))
    if name == "fsdp1":
        with FullyShardedDataParallel.summon_full_params(model):
            expect(name, weight=model.blocks[0].down.weight.detach().clone())
    train(f"{name}-resumed", make, range(STEPS, STEPS + 4), STEPS + 2, optimizer.state_dict())
    train(f"{name}-late", make, range(LATE + 2), LATE)
    train(
        f"{name}-explicit",
        make,
        range(5),
        3,
        watch=lambda m: healthpill.watch(m, on_failure="raise"),
    )
overflow_before_a_collective()
fault_in_the_backward_pass_of_fsdp2()
one_shard_is_bad("shard-skip", "skip")
one_shard_is_bad("shard-raise", "raise")
only_one_rank_skips()
dist.barrier()
dist.destroy_process_group()
