"""Takes the minutes out of the first call of a peer that is written in Triton.

Triton's tuner compiles a kernel's configurations one after another. Here many processes compile them into Triton's
cache first. Each makes every call on meta tensors, launches nothing, and compiles what no other has claimed.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench.case import Draw, Entry, by_folder
from trilith._tools.workers import Pool

_WARMUP_MS, _TIMED_MS = 5, 20  # for each configuration. Triton's own are 25 and 100.


def shorten_trials() -> None:
    """The tuner still tries every configuration."""
    do_bench = partial(import_module("triton.testing").do_bench, warmup=_WARMUP_MS, rep=_TIMED_MS)
    import_module("triton.runtime").Autotuner.do_bench = staticmethod(do_bench)


def compile_configurations(entries: Sequence[Entry], jobs: int, timeout: float) -> Iterator[tuple[str, str]]:
    """Says how each process fared. After a failure the timed process compiles for itself, and reports any fault."""
    shares = [group for group in by_folder(entries) for _ in range(max(round(jobs * len(group) / len(entries)), 1))]
    if shares:
        with TemporaryDirectory() as claims, Pool(len(shares), "cuda") as pool:  # a process for each share
            outcomes = pool.map([partial(_compile_unclaimed, share, Path(claims)) for share in shares], timeout)
            for share, (news, failure, _) in zip(shares, outcomes, strict=True):
                yield share[0][1].name, f"not compiled ahead: {failure}" if failure else news


def _compile_unclaimed(entries: Sequence[Entry], claims: Path) -> str:
    claimed, faults = _compile_in_place_of_launches(claims), []
    for case, contender in entries:
        try:
            if contender.library:
                contender.library.load()
            with torch.autograd.set_multithreading_enabled(False):
                contender.prepare(case.inputs(Draw("meta", case.dtype, seed=0))).run()
        except Exception as error:
            faults.append(f"{case.name}: {error!r}")
    return f"compiled {len(claimed)} configurations" + (f", but stopped early in {faults[0]}" if faults else "")


def _compile_in_place_of_launches(claims: Path) -> list[str]:
    """For the rest of this process. Returns the list of its claims, which grows."""
    triton, claimed = import_module("triton"), []
    run = triton.JITFunction.run

    def is_taken(*, key: str, fn: Any, **_: object) -> bool:
        name = hashlib.sha256(f"{fn.jit_function.cache_key} {key}".encode()).hexdigest()
        try:
            (claims / name).touch(exist_ok=False)
        except FileExistsError:
            return True
        claimed.append(name)
        return False

    def compile_kernel(function: Any, *arguments: object, **keywords: object) -> None:
        with suppress(triton.TritonError):  # The tuner too passes over a configuration that does not fit the chip.
            if (kernel := run(function, *arguments, **keywords | {"warmup": True})) is not None:
                kernel._init_handles()  # builds its launcher, with the C compiler

    def compile_each_configuration(tuner: Any, *arguments: object, **keywords: object) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        for configuration in tuner.prune_configs(keywords):
            tuner.fn.run(*arguments, **keywords, **configuration.all_kwargs())

    triton.knobs.runtime.jit_cache_hook = is_taken
    triton.JITFunction.run, triton.runtime.Autotuner.run = compile_kernel, compile_each_configuration
    return claimed
