"""What `healthpill replay` runs, once it has found the failure's file."""

import argparse
import contextlib
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from healthpill._diagnosis import printable
from healthpill._replay import context, experiments, file, report, script
from healthpill._replay.experiments import Conclusion
from healthpill._replay.file import Failure, ReplayError
from healthpill._replay.refining import refine


def main() -> int:
    parser = argparse.ArgumentParser(prog="healthpill replay")
    parser.add_argument("file", type=Path)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--format", choices=["text", "json"], default="text")
    options = parser.parse_args()
    try:
        failure = file.load(options.file)
        _say(
            f"replaying {options.file}, which runs the trainer's code that is saved or named there"
        )
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result, problem = _replay(failure, options.script)
    except ReplayError as error:
        _say(str(error))
        return 2
    print(json.dumps(result) if options.format == "json" else report.to_text(result))
    if problem:
        _say(problem)
    return 2 if problem else 0


def _replay(failure: Failure, script_path: Path | None) -> tuple[dict[str, Any], str]:
    """The result, and why there is no script, if one was wanted."""
    _take_on_trainers_settings(failure)
    conclusion = experiments.conclude(failure, _examine_units(failure))
    origin, unit = failure.origin, conclusion.unit
    candidates = [unit] if unit and conclusion.has_failed_again else []
    # The trainer could not see into a compiled block, nor copy an op within one on a GPU.
    is_worth_refining = conclusion.cause != "compiler" and (script_path or not origin["op_output"])
    is_block = bool(candidates) and candidates[0].is_block
    if is_block and is_worth_refining and (refined := refine(candidates[0], origin)):
        origin = origin if origin["op_output"] else refined.origin
        candidates = refined.ops + candidates
    problem = ""
    if script_path:
        try:
            script.write(script_path, candidates, failure, conclusion.cause)
        except ReplayError as error:
            script_path, problem = None, str(error)
    written = str(script_path) if script_path else None
    return report.to_json(failure, conclusion, origin, written), problem


def _examine_units(failure: Failure) -> list[Conclusion]:
    """An op may do without the block, whose class may not be at hand."""
    conclusions: list[Conclusion] = []
    for unit in failure.units:
        try:
            conclusions.append(experiments.examine(failure, unit))
        except ReplayError as error:
            if not conclusions:
                raise
            _say(str(error))
        if conclusions[-1].has_failed_again and conclusions[-1].cause != "repeatable":
            break
    return conclusions


def _take_on_trainers_settings(failure: Failure) -> None:
    for name in [each for each in os.environ if each.startswith("HEALTHPILL_")]:
        del os.environ[name]
    sys.path += [each for each in failure.python_path if each not in sys.path]
    # A script needs only those that differ from the defaults.
    failure.backend_settings = context.restore_backend_settings(failure.backend_settings)
    torch.set_default_dtype(getattr(torch, failure.default_dtype))
    for library in failure.libraries:
        with contextlib.suppress(OSError):  # If its op is needed, that will be said.
            torch.ops.load_library(library)


def _say(text: str) -> None:
    print(f"healthpill: {printable(text)}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
