"""Runs clang-tidy on every file of ours that the host compiler builds.

Usage: tidy.py CLANG_TIDY JOBS [FILE...]

The CUDA kernel is among them, as the emulator builds it. clang cannot read nvcc's commands, so it
gets a compilation database without them.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path("build").resolve()
DATABASE = BUILD / "tidy"


def is_ours(file: Path) -> bool:
    """Generated code is not, nor nanobind's, which is compiled with ours."""
    return file.suffix in (".cc", ".cu") and not file.is_relative_to(BUILD)


def write_database() -> list[str]:
    """Returns the files in it."""
    commands = {
        entry["file"]: entry
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
        if "nvcc" not in entry["command"] and is_ours(Path(entry["file"]))
    }
    DATABASE.mkdir(exist_ok=True)
    (DATABASE / "compile_commands.json").write_text(json.dumps(list(commands.values())))
    return list(commands)


def main(clang_tidy: str, jobs: str, *only: str) -> int:
    def check(file: str) -> bool:
        command = [clang_tidy, "--quiet", "-p", str(DATABASE), "--extra-arg=-w", file]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    files = write_database()
    with ThreadPoolExecutor(int(jobs)) as pool:
        clean = list(pool.map(check, only or files))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
