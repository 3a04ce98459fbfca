import subprocess
import sys
from pathlib import Path


def test_the_gpu_branch_on_the_emulator():
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("on_emulator.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
