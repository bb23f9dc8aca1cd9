"""The benchmarks reach SGLang's kernels without the engine, and give them the problem that they give trilith."""

import os
import subprocess
import sys

# Triton's interpreter has no bfloat16, and does not know `exp` under the second name that SGLang gives it.
SCRIPT = """
import dataclasses, importlib, sys, torch, triton.language
from bench import jobs, libraries
from bench.cases import dspark_draft, serving_steps

assert libraries.SGLANG.load() == "sglang 1.0.1"
importlib.import_module("sglang.kernels.ops.attention.fla.op").exp = lambda x: triton.language.exp(x)
importlib.import_module("sglang.kernels.ops.attention.fla.kda")
for case in (*(serving_steps.step_case(1, length, 1) for length in (1, 2)), dspark_draft.draft_case(2, 99, torch.half)):
    run, check = jobs.prepare(dataclasses.replace(case, dtype=torch.float16), case.contenders[-1], "cpu")
    errors = check(run())
    assert case.contenders[-1].name == "SGLang" and all(error.passes for error in errors.values()), errors
assert "transformers" not in sys.modules
"""


def test_the_kernels_pass_the_benchmarks_checks():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": ""}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
