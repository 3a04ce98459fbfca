"""Trains on whole batches, or under FSDP2 on each rank's share. An argument spoils rank 1."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
if ranks > 1:
    dist.init_process_group("gloo")
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.randn(8, 8).chunk(ranks)[rank]).square().mean().backward()
    if sys.argv[1:] and (rank, step) == (1, 3):
        model[0].weight.grad.to_local().mul_(2)
    optimizer.step()
    optimizer.zero_grad()
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
