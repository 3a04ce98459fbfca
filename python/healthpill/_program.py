"""Runs the healthpill program, so that Python needs no readers or rules of its own."""

import subprocess
from pathlib import Path
from typing import Any

import healthpill


def run(*arguments: str, **options: Any) -> "subprocess.CompletedProcess[bytes]":
    """The options are those of `subprocess.run`."""
    # An editable install has two folders.
    own = (Path(each, "bin", "healthpill") for each in healthpill.__path__)
    program = next(filter(Path.exists, own), "healthpill")
    return subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, **options
    )
