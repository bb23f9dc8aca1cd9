"""The options by which the commands choose cases from the catalogue."""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from trilith._runtime.targeting import gpu_target
from trilith._tools.capture import calls_of
from trilith._tools.catalogue import ENTRIES, Case, Entry, entries_named
from trilith.dialect.targets import find_target

N = TypeVar("N", int, float)

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MAY_BE_ZERO = ("window", "packed", "split", "sampled", "initial", "v_first")


def make_parser(command: str, description: str | None, entries: Iterable[Entry]) -> argparse.ArgumentParser:
    """With the options for shapes, and a list of the ops in its help."""
    lines = (
        f"\n  {entry.name:<18}{entry.summary}\n  {'':<18}{' '.join(f'{k}={v}' for k, v in entry.shape.items())}"
        for entry in entries
    )
    parser = argparse.ArgumentParser(
        f"trilith {command}",
        description=description,
        epilog=f"ops, which also go by their public names, and their sizes by default:{''.join(lines)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--shape",
        type=_sizes,
        action="extend",
        default=[],
        metavar="NAME=SIZE,...",
        help="other sizes than those below",
    )
    parser.add_argument("--dtype", choices=_DTYPES, help="default: bfloat16, or float16 on a target without it")
    return parser


def positive(kind: Callable[[str], N]) -> Callable[[str], N]:
    def number(text: str) -> N:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"found {text}, expected a positive number")
        return value

    return number


def _sizes(text: str) -> list[tuple[str, int]]:
    sizes = []
    for pair in text.replace(",", " ").split():
        name, _, size = pair.partition("=")
        least = int(name not in _MAY_BE_ZERO)
        if not (size.isdecimal() and least <= int(size) < 2**31):
            raise argparse.ArgumentTypeError(f"found {pair!r}, expected NAME=SIZE with a size from {least} to 2^31 - 1")
        sizes.append((name, int(size)))
    return sizes


def runnable_target(target: str | None = None) -> str | None:
    """This target if the GPU at hand can run it, or with no choice the GPU's own."""
    try:
        return gpu_target(torch.cuda.current_device(), target) if torch.cuda.is_available() else None
    except ValueError:
        return None


def dtype_for(target: str, name: str | None = None) -> torch.dtype:
    return _DTYPES[name or ("bfloat16" if "bf16" in find_target(target).half_types else "float16")]


def choose_entries(parser: argparse.ArgumentParser, names: Sequence[str]) -> list[Entry]:
    for name in names:
        if not entries_named(name):
            known = dict.fromkeys(each for entry in ENTRIES.values() for each in (*entry.functions, entry.name))
            parser.error(f"found the op {name!r}, expected one of {', '.join(known)}")
    return list({entry.name: entry for name in names for entry in entries_named(name)}.values())


def choose_cases(
    parser: argparse.ArgumentParser,
    options: argparse.Namespace,
    names: Sequence[str],
    target: str,
    device: str,
    prepare: Callable[[Case], Case] = lambda case: case,
) -> list[Case]:
    """`prepare` comes before `--shape`, whose sizes go to each op that has them. A wrong choice ends the command."""
    entries, sizes = choose_entries(parser, names), dict(options.shape)
    known = dict.fromkeys(name for entry in entries for name in entry.shape)
    for name in sizes.keys() - known.keys():
        parser.error(f"--shape: found {name!r}, expected one of {', '.join(known)}")
    cases = [prepare(Case(entry, entry.shape, dtype_for(target, options.dtype), target, device)) for entry in entries]
    cases = [case.resized({name: sizes[name] for name in sizes if name in case.shape}) for case in cases]
    for case in cases if sizes or options.dtype else ():
        try:
            calls_of(case)
        except (TypeError, ValueError, RuntimeError) as error:
            parser.error(f"{case.entry.name}: {error}")
    return cases
