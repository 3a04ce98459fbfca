"""Has the healthpill program diagnose an excerpt, so that there is only one diagnosis."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from healthpill._program import program

_LONGEST_SECONDS = 60


class Report(NamedTuple):
    diagnosis: dict[str, Any]
    text: str


def diagnose(rank_file: bytes, only_settled: bool) -> Report | None:
    """None if nothing has gone wrong. Raises if the program cannot tell."""
    # Python's exit would remove a TemporaryDirectory from under the judge's thread.
    folder = tempfile.mkdtemp(prefix="healthpill-")
    try:
        Path(folder, "excerpt.pills").write_bytes(rank_file)
        flags = ["--only_settled"] if only_settled else []
        diagnosis = json.loads(_run(folder, "--format=json", *flags))
        if diagnosis["verdict"] not in ("nonfinite", "diverged"):
            return None
        return Report(diagnosis, _run(folder))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run(folder: str, *flags: str) -> str:
    result = subprocess.run(
        [program(), "diagnose", "--logdir", folder, *flags],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_LONGEST_SECONDS,
        start_new_session=True,  # Out of reach of a launcher that is stopping the job.
    )
    if not result.stdout:
        raise RuntimeError(result.stderr.decode(errors="replace").strip())
    return result.stdout.decode()
