"""The benchmarks reach SGLang's kernels without the engine, and call them with arguments that they have."""

import os
import subprocess
import sys

# Each launch is noted, and not made.
SCRIPT = """
import sys, triton
from bench import jobs, libraries
from bench.cases import dspark_draft, serving_prefill, serving_steps

assert libraries.SGLANG.load() == "sglang 1.0.1"
launches = []
triton.JITFunction.run = triton.runtime.Autotuner.run = lambda *arguments, **keywords: launches.append(keywords)
for case in (*serving_prefill.CASES[:1], *serving_steps.CASES[::3], dspark_draft.CASES[0]):
    launches.clear()
    jobs.prepare(case, case.contenders[-1], "meta").run()
    print(case.contenders[-1].name, len(launches))
assert "transformers" not in sys.modules
"""


def test_each_case_launches_sglangs_kernels():
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"SGLang {launches}" for launches in (8, 2, 2, 14)], done.stderr
    assert done.returncode == 0, done.stderr
