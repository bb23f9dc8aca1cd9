"""The libraries that peers come from, beyond PyTorch. None of them has to be installed."""

import importlib.metadata
import os
import sys
from importlib import import_module
from typing import NamedTuple


class UnavailableError(Exception):
    """A library is not installed, or was built for another PyTorch."""


class Library(NamedTuple):
    module: str
    package: str
    folder: str | None = None  # where a second release is installed. A process can load only one of the two.
    target: str | None = None  # the only chip on which it runs

    def load(self) -> str:
        """Returns the package's name and version."""
        if self.folder:
            if not os.path.isdir(self.folder):
                raise UnavailableError(f"found no folder {self.folder}")
            if (path := os.path.abspath(self.folder)) not in sys.path:
                sys.path.insert(0, path)
        try:
            import_module(self.module)
        except ImportError as error:
            raise UnavailableError(error) from error
        return f"{self.package} {importlib.metadata.version(self.package)}"


FLA = Library("fla", "fla-core")
FLA_LAYERS = Library("fla.layers", "flash-linear-attention")
FLA_050 = FLA._replace(folder="build/fla-0.5.0")
CUDNN = Library("cudnn", "nvidia-cudnn-frontend", target="sm_90a")
SGLANG = Library("bench.sglang_kernels", "sglang")
FLASH_KDA = Library("flash_kda", "tokenspeed-flashkda", target="sm_90a")
