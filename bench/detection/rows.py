"""The group `detection` of `./dev bench`."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from detection import score
from detection.records import SETS
from servers import BENCH, BUILD
from table import Row, Target, at_most


def detection() -> Iterator[Row]:
    """Trains in a process of its own, which keeps each framework to one thread."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        command = [sys.executable, "-m", "detection", "train", folder, "--seeds", "0", "1", "2"]
        subprocess.run(command, cwd=BENCH, check=True)
        scores = score.scores(Path(folder))
    print(score.report(scores), end="\n\n")
    tuning, held_out = (score.planted(scores, name) for name in SETS)
    baseline, found = (
        100 * sum(each.is_right for each in runs) / len(runs) for runs in (tuning, held_out)
    )
    work = f"{len(held_out)} faults in held-out models: found"
    yield Row(work, "%", found, "tuning models", baseline, Target("value", ">=", 95))
    healthy = score.healthy(scores)
    alarms = sum(not each.is_right for each in healthy)
    yield Row("Healthy runs with a false alarm", "runs", alarms, "all", len(healthy), at_most(0))
