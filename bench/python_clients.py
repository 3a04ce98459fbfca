"""Trainers that do nothing but log small tensors, so that the whole way into a store is timed.

Usage: python_clients.py ADDRESS
"""

import multiprocessing
import sys
import timeit

import numpy as np

import healthpill

CLIENTS, STEPS, TENSORS = 2, 300, 1000
_STEPS_IN_FLIGHT = 30  # Well within the outbox, so that none is dropped.


def _log(address: str, rank: int) -> tuple[float, float]:
    values = np.random.default_rng(rank).normal(size=(TENSORS, 64)).astype("f")
    tensors = {f"model.layers.{number}": row for number, row in enumerate(values)}
    with healthpill.Client(address, run="clients", rank=rank) as client:
        start = timeit.default_timer()
        for step in range(STEPS):
            client.log(step, tensors)
            if (step + 1) % _STEPS_IN_FLIGHT == 0:
                client.flush()
    return start, timeit.default_timer()


def seconds(address: str) -> float:
    """From the first client's start until the last has all its pills stored."""
    with multiprocessing.get_context("spawn").Pool(CLIENTS) as pool:
        times = pool.starmap(_log, [(address, rank) for rank in range(CLIENTS)], 1)
    return max(end for _, end in times) - min(start for start, _ in times)


if __name__ == "__main__":
    print(seconds(sys.argv[1]))
