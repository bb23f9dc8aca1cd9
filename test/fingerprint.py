"""Prints a digest of each headline kernel's machine code: `python -m test.fingerprint [TARGET ...] [WORKLOAD ...]`.

A change that only moves code leaves the output as it was.
"""

import hashlib
import sys
from itertools import product

from test.lowering.headline import WORKLOADS, programs
from trilith.dialect.targets import TARGETS

if __name__ == "__main__":
    chosen = ([name for name in names if name in sys.argv] or names for names in (TARGETS, WORKLOADS))
    for target, workload in product(*chosen):
        for kernel in (kernel for program in programs(workload, target) for kernel in program.kernels):
            print(target, workload, kernel.name, hashlib.sha256(kernel.assembly.encode()).hexdigest()[:16], flush=True)
