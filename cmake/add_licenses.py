"""Adds to a repaired wheel the licences of the others' code in it, as Debian records them.

Usage: add_licenses.py WHEEL
"""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# These are only headers, so auditwheel does not see them.
COMPILED_IN = ("libcli11-dev", "nlohmann-json3-dev")


def bundled_packages(dist_info: Path) -> set[str]:
    components = json.loads((dist_info / "sboms/auditwheel.cdx.json").read_text())["components"]
    return {each["name"] for each in components if each["purl"].startswith("pkg:deb/")}


def add_licenses(dist_info: Path) -> None:
    licenses = dist_info / "licenses"
    licenses.mkdir(exist_ok=True)
    for package in (*bundled_packages(dist_info), *COMPILED_IN):
        notice = Path("/usr/share/doc", package, "copyright")
        shutil.copy(notice, licenses / f"{package}.copyright")
        # Debian refers to the common licences, and does not repeat them.
        for common in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text()):
            shutil.copy(common, licenses)
    nanobind = importlib.metadata.distribution("nanobind").read_text("licenses/LICENSE")
    assert nanobind is not None
    (licenses / "nanobind.copyright").write_text(nanobind)


def main(wheel: Path) -> None:
    tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*tool, "unpack", "--dest", folder, str(wheel)], check=True)
        (dist_info,) = Path(folder).glob("*/*.dist-info")
        add_licenses(dist_info)
        pack = [*tool, "pack", "--dest-dir", str(wheel.parent), str(dist_info.parent)]
        subprocess.run(pack, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
