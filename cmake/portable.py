"""Makes what conda-forge's toolchain has built run on any Linux with glibc 2.28.

Usage: portable.py TOOLCHAIN wheel WHEEL FOLDER           Writes a manylinux wheel into the folder
       portable.py TOOLCHAIN gather FOLDER BINARY...      Gives the binaries their libraries there

conda-forge's libraries need a newer C++ runtime than such a system has, and a trainer has loaded
the system's by the time it loads us. So ours comes along under other names, for the file and for
its symbols' versions, and neither runtime can bind to the other.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

PLATFORM = "manylinux_2_28_x86_64"
FROM_THE_SYSTEM = ("libgcc_s.so.1", "libz.so.1")
# These are compiled in, and so are no file's dependency.
HEADER_PACKAGES = ("cli11", "cpp-httplib", "cuda-cudart-static_linux-64", "nlohmann_json")

# Each new name is as long as the old, so that it can be written in place.
CXX_RUNTIME = {b"libstdc++.so": b"libowncxx.so", b"GLIBCXX_": b"OWN_CXX_", b"CXXABI_": b"OWNABI_"}
# Only for a library that needs its newer arithmetic. The others keep the system's, since glibc
# unwinds an ending thread with that.
GCC_RUNTIME = {b"libgcc_s.so": b"libown_g.so", b"GCC_": b"OWN_"}
NEWER_GCC = re.compile(rb"\0GCC_([89]|\d\d)\.")

GLOBAL, GNU_UNIQUE = 1, 10  # ELF's bindings of symbols.


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def renamed(name: bytes, names: dict[bytes, bytes]) -> bytes:
    return re.sub(b"|".join(map(re.escape, names)), lambda old: names[old[0]], name)


def use_own_runtime(binary: Path) -> bool:
    """Returns whether it needs our copy of GCC's runtime."""
    image = bytearray(binary.read_bytes())
    with binary.open("rb") as file:
        strings, symbols = map(ELFFile(file).get_section_by_name, (".dynstr", ".dynsym"))
        assert strings is not None
        assert symbols is not None
    where = slice(strings["sh_offset"], strings["sh_offset"] + strings["sh_size"])
    has_own_gcc = NEWER_GCC.search(image[where]) is not None
    names = CXX_RUNTIME | (GCC_RUNTIME if has_own_gcc else {})
    whole_names = {b"\0" + old: b"\0" + new for old, new in names.items()}
    image[where] = renamed(bytes(image[where]), whole_names)
    # The loader shares a unique symbol among all libraries, whatever its version.
    first_info = symbols["sh_offset"] + 4
    for at in range(first_info, first_info + symbols["sh_size"], symbols["sh_entsize"]):
        if image[at] >> 4 == GNU_UNIQUE:
            image[at] = GLOBAL << 4 | image[at] & 0xF
    binary.write_bytes(image)
    return has_own_gcc


def gather(toolchain: Path, folder: Path, binaries: list[Path]) -> set[Path]:
    """Returns the toolchain's libraries that it has copied."""
    environment = os.environ | {"LD_LIBRARY_PATH": str(toolchain / "lib")}
    listing = subprocess.check_output(["ldd", *binaries], env=environment, text=True)
    needed = {Path(path) for path in re.findall(r"=> (/.*) \(0x", listing)}
    ours = {toolchain / "lib" / each.name for each in needed if each.is_relative_to(toolchain)}
    libraries = {each for each in ours if each.name not in FROM_THE_SYSTEM}
    folder.mkdir(parents=True, exist_ok=True)

    def copy(library: Path) -> Path:
        name = renamed(library.name.encode(), CXX_RUNTIME | GCC_RUNTIME).decode()
        run("strip", "--strip-unneeded", library, "-o", folder / name)
        return folder / name

    files = [*binaries, *map(copy, libraries)]
    if sum(map(use_own_runtime, files)):
        libraries.add(gcc_runtime := toolchain / "lib/libgcc_s.so.1")
        use_own_runtime(copy(gcc_runtime))
    for file in files:
        way = os.path.relpath(folder, file.parent)
        run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{way}", file)
    return libraries


def add_licenses(toolchain: Path, libraries: set[Path], folder: Path) -> None:
    files = {str(each.resolve().relative_to(toolchain)) for each in libraries}
    for record in toolchain.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if package["name"] in HEADER_PACKAGES or files & set(package["files"]):
            own = folder / package["name"]
            own.mkdir(parents=True)
            (own / "PACKAGE").write_text(f"conda-forge's {package['fn']}: {package['license']}\n")
            notices = [toolchain / each for each in package["files"] if "/licenses/" in each]
            notices += Path(package["extracted_package_dir"], "info/licenses").rglob("*")
            for notice in filter(Path.is_file, notices):
                shutil.copy(notice, own)
    shutil.copy("/usr/share/common-licenses/GPL-3", folder)  # GCC's packages only refer to it.
    nanobind = importlib.metadata.distribution("nanobind").read_text("licenses/LICENSE")
    assert nanobind is not None
    (folder / "nanobind").mkdir()
    (folder / "nanobind/LICENSE").write_text(nanobind)


def make_wheel(toolchain: Path, wheel: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch, wheel)
        (dist_info,) = scratch.glob("*/*.dist-info")
        package = dist_info.parent / "healthpill"
        binaries = [package / "bin/healthpill", *package.glob("_native*.so")]
        libraries = gather(toolchain, scratch / "lib", binaries)
        for binary in binaries:  # auditwheel unpacks the wheel elsewhere.
            run("patchelf", "--force-rpath", "--set-rpath", scratch / "lib", binary)
        add_licenses(toolchain, libraries, dist_info / "licenses")
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, dist_info.parent)
        repair = [sys.executable, "-m", "auditwheel", "repair", "--only-plat", "--plat", PLATFORM]
        run(*repair, "--wheel-dir", folder, *scratch.glob("*.whl"))


if __name__ == "__main__":
    root, first, *rest = (Path(each).resolve() for each in sys.argv[1:2] + sys.argv[3:])
    if sys.argv[2] == "wheel":
        make_wheel(root, first, *rest)
    else:
        gather(root, first, rest)
