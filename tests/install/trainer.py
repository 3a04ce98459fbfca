"""Its loss is the log of a number that falls below zero at step 3."""

import sys

import numpy as np

import healthpill

with healthpill.Client(sys.argv[1] or None, run="installed") as client:
    for step in range(5):
        margin = np.full(4, 2.5 - step, np.float32)
        client.log(step, {"margin": margin, "loss": np.log(margin)})
