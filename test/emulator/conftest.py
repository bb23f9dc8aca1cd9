"""The kernels here are written with the back-end tests' helpers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "backend"))
