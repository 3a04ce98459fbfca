"""Scores the line and the replay's cause on the programs in failing_kernels/."""

import importlib
import inspect
import json
import pkgutil
import subprocess
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import failing_kernels
import healthpill
from servers import HEALTHPILL

BAD_STEP = 70  # By default a light step.
BATCH = 16


class Program(NamedTuple):
    run: Callable[[failing_kernels.Train, int], None]
    line: tuple[str, int]
    cause: str


class Score(NamedTuple):
    program: str
    has_line: bool
    has_cause: bool
    cause: str | None


def programs() -> Iterator[Program]:
    for each in pkgutil.iter_modules(failing_kernels.__path__):
        module = importlib.import_module(f"failing_kernels.{each.name}")
        lines = inspect.getsource(module).splitlines()
        for name, cause in module.CAUSES.items():
            (number,) = (i for i, line in enumerate(lines, 1) if line.endswith(f"Fault of {name}"))
            yield Program(getattr(module, name), (inspect.getfile(module), number), cause)


def train_watched(program: Program, logdir: Path, bad_step: int = BAD_STEP) -> None:
    def train(
        model: Any,
        loss_of: Callable[[bool], Any],
        optimizer: Any = None,
        before_update: Callable[[], None] | None = None,
    ) -> None:
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-3)
        with healthpill.watch(model, optimizer, logdir=logdir):
            for step in range(bad_step + 2):
                loss_of(step == bad_step).backward()
                if before_update:
                    before_update()
                optimizer.step()
                optimizer.zero_grad()

    torch.manual_seed(0)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program.run(train, BATCH)


def scores(logdirs: Path) -> Iterator[Score]:
    """The line is the replay's if there is one, and else the diagnosis's."""
    for program in programs():
        train_watched(program, logdir := logdirs / uuid.uuid4().hex)
        command = [str(HEALTHPILL), "replay", f"--logdir={logdir}", "--format=json"]
        output = subprocess.run(command, capture_output=True).stdout
        result = json.loads(output) if output else healthpill.diagnose(logdir)
        source, cause = (result.get("origin") or {}).get("source") or {}, result.get("cause")
        has_line = (source.get("file"), source.get("line")) == program.line
        yield Score(program.run.__name__, has_line, cause == program.cause, cause)
