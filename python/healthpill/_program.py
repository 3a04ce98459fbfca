"""Finds the healthpill program, so that Python needs no readers or rules of its own."""

from pathlib import Path

import healthpill


def program() -> str:
    # An editable install has two folders.
    own = (Path(each, "bin", "healthpill") for each in healthpill.__path__)
    return str(next(filter(Path.exists, own), "healthpill"))
