"""Diagnoses the trained runs, and compares each diagnosis with what was planted."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from detection.checks import doubling_step
from detection.records import SETS, Record, logdir_of, read_records
from servers import HEALTHPILL

# These rules compare ranks, and do not say at which step they could first have fired.
KINDS_WITHOUT_DELAY = ("same_data", "replica_drift")


@dataclass(frozen=True)
class Score:
    record: Record
    diagnosis: dict[str, Any]  # Empty if the run did not go as planned.

    @property
    def verdict(self) -> str:
        return str(self.diagnosis["verdict"])

    @property
    def warnings(self) -> list[dict[str, Any]]:
        return self.diagnosis.get("warnings") or []

    @property
    def is_right(self) -> bool:
        kind = self.record.kind
        if kind is None:
            return self.verdict == "healthy" and not self.warnings
        if kind == "diverged":
            return self.verdict == "diverged"
        if self.verdict == "nonfinite" or (kind == "loss_spike" and self.verdict == "diverged"):
            return False
        return any(warning["kind"] == kind for warning in self.warnings)

    def found_steps(self) -> list[tuple[str, int]]:
        """Each finding's kind, and the step at which it was made."""
        steps = [(warning["kind"], warning.get("found_step")) for warning in self.warnings]
        if self.verdict == "diverged":
            steps.append(("diverged", self.diagnosis["divergence"]["found_step"]))
        return [(kind, step) for kind, step in steps if step is not None]

    @property
    def delay(self) -> int | None:
        """Steps from the fault to the finding of its kind."""
        if not self.is_right or self.record.kind in KINDS_WITHOUT_DELAY:
            return None
        steps = [step for kind, step in self.found_steps() if kind == self.record.kind]
        return min(steps) - self.record.planted_step if steps else None

    @property
    def lead(self) -> int | None:
        """Steps from the first finding after the fault to the doubling of the loss."""
        planted = self.record.planted_step
        doubled = doubling_step(self.record.losses, planted)
        steps = [step for _, step in self.found_steps() if step >= planted]
        return doubled - min(steps) if steps and doubled is not None else None


def _diagnose(logdir: Path) -> Any:
    command = [str(HEALTHPILL), "diagnose", "--logdir", str(logdir), "--format", "json"]
    # The command caches an index in TMPDIR, which an older build may have made.
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TMPDIR": cache}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode not in (0, 1) or not result.stdout:
        raise RuntimeError(f"{logdir} could not be diagnosed:\n{result.stdout}{result.stderr}")
    return json.loads(result.stdout)


def scores(folder: Path, sets: Sequence[str] = SETS, pattern: str = "") -> list[Score]:
    return [
        Score(record, {} if record.error else _diagnose(logdir_of(folder, record.run, record.seed)))
        for record in read_records(folder)
        if record.model_set in sets and re.search(pattern, record.run)
    ]


def planted(scores: Iterable[Score], model_set: str) -> list[Score]:
    return [s for s in scores if s.diagnosis and s.record.model_set == model_set and s.record.kind]


def healthy(scores: Iterable[Score]) -> list[Score]:
    return [score for score in scores if score.diagnosis and score.record.kind is None]


def _mistake(score: Score) -> str:
    record = score.record
    run = f"{record.run}, seed {record.seed} ({record.model_set})"
    if record.error:
        return f"{run}: not scored: {record.error}"
    expected = f"{record.kind} from step {record.planted_step}" if record.kind else "nothing"
    first_of_kind = {warning["kind"]: warning for warning in reversed(score.warnings)}
    found = [f"{kind} in {w['tensor']} at step {w['step']}" for kind, w in first_of_kind.items()]
    verdict = score.verdict
    if origin := score.diagnosis.get("origin"):
        verdict += f" in {origin['tensor']} at step {origin['step']}"
    return f"{run}: expected {expected}; got {', '.join([verdict, *found])}"


def _median(steps: Iterable[int | None]) -> str:
    known = [step for step in steps if step is not None]
    return f"{median(known):g}" if known else ""


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _faults_table(scores: list[Score], sets: list[str]) -> str:
    columns = ("found", "median delay", "median lead")
    lines = [["Kind", *(f"{model_set}: {column}" for model_set in sets for column in columns)]]
    for kind in sorted({score.record.kind for score in scores if score.record.kind}):
        line = [kind]
        for model_set in sets:
            runs = [score for score in planted(scores, model_set) if score.record.kind == kind]
            line.append(f"{sum(score.is_right for score in runs)} / {len(runs)}")
            line.append(_median(score.delay for score in runs))
            line.append(_median(score.lead for score in runs) if kind == "diverged" else "")
        lines.append(line)
    return _markdown(lines)


def _healthy_table(scores: list[Score], sets: list[str]) -> str:
    lines = [["Healthy runs", "Count", "Called diverged", "Called nonfinite", "With a warning"]]
    for model_set in sets:
        runs = [score for score in healthy(scores) if score.record.model_set == model_set]
        verdicts = [score.verdict for score in runs]
        warned = sum(bool(score.warnings) for score in runs)
        counts = (len(runs), verdicts.count("diverged"), verdicts.count("nonfinite"), warned)
        lines.append([model_set, *map(str, counts)])
    return _markdown(lines)


def report(scores: list[Score]) -> str:
    sets = [name for name in SETS if any(score.record.model_set == name for score in scores)]
    mistakes = [_mistake(score) for score in scores if not (score.diagnosis and score.is_right)]
    legend = (
        "Delay: steps from the fault to its finding. Lead: steps from the first warning or the\n"
        "verdict to the doubling of the loss, negative if the loss doubled first."
    )
    parts = ["\n".join(mistakes), _faults_table(scores, sets), legend, _healthy_table(scores, sets)]
    return "\n\n".join(part for part in parts if part)
