"""What training leaves for scoring: a logdir for each run and seed, and a record beside it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

# Thresholds may be chosen on the first set of models. The second is the one to report.
SETS = ("tuning", "held_out")


@dataclass(frozen=True)
class Record:
    run: str
    seed: int
    model_set: str
    kind: str | None  # The finding that is expected. None for a healthy run.
    planted_step: int
    losses: list[float]
    seconds: float
    error: str | None  # Why the run cannot be scored.

    def write(self, folder: Path) -> None:
        path = logdir_of(folder, self.run, self.seed).with_suffix(".json")
        path.write_text(json.dumps(asdict(self)))


def logdir_of(folder: Path, run: str, seed: int) -> Path:
    return folder / f"{run}-seed{seed}"


def read_records(folder: Path) -> list[Record]:
    return [Record(**json.loads(path.read_text())) for path in sorted(folder.glob("*-seed*.json"))]
