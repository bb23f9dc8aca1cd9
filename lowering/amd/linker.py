"""Linking an object file into a code object, with the linker in IREE's wheel."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

from trilith.dialect.definition import require


def find_linker() -> Path:
    """Looks without importing IREE's compiler, which is slow to load."""
    package = importlib.util.find_spec("iree")
    for folder in (package and package.submodule_search_locations) or ():
        linker = Path(folder, "compiler", "_mlir_libs", "iree-lld")
        if linker.is_file():
            return linker
    raise RuntimeError("gfx950 code is linked by iree-lld, which was not found: install iree-base-compiler")


def link(linker: Path, object_file: bytes) -> bytes:
    with tempfile.TemporaryDirectory(prefix="trilith-") as folder:
        source, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(object_file)
        command = [str(linker), "-flavor", "gnu", "-shared", "--no-undefined", str(source), "-o", str(linked)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        require(done.returncode == 0, f"does not link: {done.stderr.strip()}")
        return linked.read_bytes()
