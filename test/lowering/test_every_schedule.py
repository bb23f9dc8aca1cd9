"""Each schedule that ships gives the right results on every target, and its machine code has no fault."""

import os
import random
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from test.backends import GPUS, Backend
from test.launches import watch_launches
from test.lowering.machine_faults import faults_of, module_of, needs_assembler
from test.lowering.schedule_calls import Convolve, Intra, Kda, Markov, Nsa, Paged, Ranking, Recurrent
from test.lowering.shipped_schedules import Row, identities, rows, shapes
from trilith import lowering
from trilith._torch.calls import forget_calls
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.structure import ops_of
from trilith.dialect.targets import TARGETS
from trilith.lowering.choices import choices_of, function_name, settings_of

pytestmark = pytest.mark.slow

DRAINS = "loops that drain their prefetch", "counted waits lost"


@pytest.fixture
def launched(monkeypatch):
    """The programs that have run, each with the names of the kernels that got any work."""
    kernels = {}
    watch_launches(monkeypatch, lambda program, names: kernels.setdefault(program, set()).update(names))
    monkeypatch.setattr("trilith._runtime.program._programs", {})  # All the rows' programs together take gigabytes.
    yield kernels
    forget_calls()


def site_of(use):
    return function_name(use.function.__module__, use.function.__name__)


def followers(launched, uses):
    """By program, the kernels in which these ops follow these schedules. Each must have one that has run.

    KDA's backward pass runs the forward kernels again, for other results. Only the first of each name is taken.
    """
    found, seen = {}, set()
    wanted = [(f"{site_of(use)}/{use.op}", settings_of(use.schedule)) for use in uses]
    missing = wanted
    with mlir_context():
        for program, names in launched.items():
            module = module_of(program, "tile")
            for kernel in ops_of(module, tile.Kernel):
                choice = next(iter(choices_of(kernel)), None)
                followed = choice and (choice.site.rpartition("/")[0], choice.settings)
                if (
                    followed in wanted
                    and kernel.sym_name in names
                    and (key := repr((followed, kernel.sym_name))) not in seen
                ):
                    missing = [each for each in missing if each != followed]
                    found.setdefault(program, set()).add(kernel.sym_name)
                    seen.add(key)
    assert missing == []
    return found


def excused(target, call):
    """The ends of the names of the faults that docs/testing.md admits to."""
    f32, markov = call.element == "f32", isinstance(call, Markov)
    unaligned = isinstance(call, Nsa) and any(width % 8 for width in call.widths)
    if f32 and target == "sm_75":
        return ("scalar products",)
    if f32 and markov and target == "sm_90a":
        return ("bank conflicts",)
    if f32 or unaligned or (markov and call.widths[0] > 512):
        return DRAINS
    return (f"kda_prepare: {DRAINS[0]}",) if call.widths[0] > 128 else ()


def check(backend, row, launched, whole=False):
    """With `whole`, also the machine code of the other kernels in those programs."""
    row.call.check(backend, row.uses)
    faults = {}
    for program, names in followers(launched, row.uses).items():
        if backend.kind == "emulator":
            faults |= faults_of(program, None if whole else names)
    admitted = ("spills in a main loop", *excused(backend.target, row.call))  # These are not the headline shapes.
    assert {name: each for name, each in faults.items() if not name.endswith(admitted)} == {}


def on_its_backends(target, row):
    for backend in (Backend("emulator", target), *(each for each in GPUS if each.target == target)):
        mark = pytest.mark.gpu if backend.kind == "gpu" else needs_assembler(target)
        yield pytest.param(backend, row, marks=mark, id=f"{row.call}-{backend}")


ROWS = [(name, row) for name, target in TARGETS.items() for row in rows(target)]


@pytest.mark.parametrize(("backend", "row"), [each for pair in ROWS for each in on_its_backends(*pair)])
def test_schedule(backend, row, launched):
    check(backend, row, launched)


def other_forms():
    """KDA's options change a kernel's body, and leave its schedule."""
    for target, (call, _) in ROWS if os.environ.get("TRILITH_EVERY_FORM") else ():
        halves = TARGETS[target].half_types
        for element, *form in product(halves if call.element in halves else ["f32"], *[(False, True)] * 4):
            if isinstance(call, Kda):
                options = dict(zip(("bounded", "norm", "packed", "split"), form, strict=True))
                other = replace(call, element=element, **options)
                with mlir_context():
                    row = Row(other, list(other.uses(TARGETS[target])))
                yield from on_its_backends(target, row)


@pytest.mark.skipif(not os.environ.get("TRILITH_EVERY_FORM"), reason="takes hours: set TRILITH_EVERY_FORM")
@pytest.mark.parametrize(("backend", "row"), list(other_forms()))
def test_every_form_of_kda(backend, row, launched):
    check(backend, row, launched, whole=True)


def test_every_tunable_function_is_enumerated():
    root, declared = Path(lowering.__file__).parent, set()
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        declared |= {function_name(module, name) for name in re.findall(r"@tunable\s+def (\w+)", path.read_text())}
    for target in TARGETS.values():
        assert {site_of(use) for row in rows(target) for use in row.uses} == declared


def any_calls(element, draw):
    """One of each kind, from all that the ops accept."""

    def size(most):
        """Powers of two and their multiples are as likely as the rest."""
        step = 2 ** draw.randrange(most.bit_length())
        return step * draw.randint(1, min(most // step, draw.choice((1, 8, most))))

    def flag():
        return draw.random() < 0.5

    yield Nsa(element, (size(256), size(256)), size(256), size(512), size(256))
    yield Ranking(element, (size(256),), size(256))
    yield Paged(element, (size(256), size(256)), size(256))
    # A split scan has the schedule of a whole one.
    yield Kda(element, (size(256), size(512)), raw=flag(), bounded=flag(), split=False)
    yield Intra(element, (size(512),), flag())
    yield Recurrent(element, (size(256), size(512)))
    yield Convolve(element, (size(16),))
    yield Markov(element, (size(4096),), flag())


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_any_shape_takes_a_schedule_that_is_checked(target):
    draw, unchecked = random.Random(0), set()
    with mlir_context():
        checked = {each for row in rows(target) for use in row.uses for each in identities(row.call, use)}
        for same in (identities(call, use) for call in shapes(target) for use in call.uses(target)):
            checked.update(() if checked.isdisjoint(same) else same)
        for element in (*target.half_types, "f32") * 200:
            for call in any_calls(element, draw):
                unchecked |= {
                    f"{call}: {use.op}" for use in call.uses(target) if checked.isdisjoint(identities(call, use))
                }
    assert unchecked == set()
