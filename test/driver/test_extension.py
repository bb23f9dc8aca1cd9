"""`trilith.tile`, through the example of its guide and through a user's mistakes."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, assert_close, on, parameter
from trilith import tile

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/alibi_attention.py"
GUIDE = (ROOT / "docs/extending.md").read_text()
ROWS = tile.TensorType(torch.float32, ["rows", 32])


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_the_example_is_short_and_uses_only_what_is_public():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 150
    assert re.findall(r"(?m)^(?:from|import) trilith.*", text) == ["import trilith", "from trilith import tile"]
    assert set(re.findall(r"\btile\.(\w+)", text)) <= set(tile.__all__)


def test_the_guide_lists_every_public_name():
    reference = GUIDE.partition("## Reference")[2].lower()
    assert [name for name in tile.__all__ if not re.search(rf"`[^`|]*\b{name.lower()}\b", reference)] == []


# test_demo_and_examples.py runs the example itself, in float16 on every target.
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        parameter(EMULATORS[0], torch.bfloat16),
        parameter(EMULATORS[3], torch.float32),
        *(parameter(backend, torch.float16) for backend in GPUS),
    ],
)
def test_the_variant_at_any_batch_and_length(example, backend, dtype):
    with backend.selected():
        program = example["build"](dtype, 2, 1, 32)
    assert program.target == backend.target
    for batch, length in [(1, 1), (2, 70), (0, 5)]:
        q, k, v = (torch.randn(batch, length, heads, 32).to(dtype) for heads in (2, 1, 1))
        inputs = backend.place((q * 16, k, v, torch.tensor([0.5, 0.0])))  # logits large enough to meet the cap
        assert_close(program(*inputs), example["reference"](*inputs))


@on(*EMULATORS, *GPUS, quick=True)
def test_a_convolution_looks_back_past_the_first_row_and_column(backend):
    def convolve(host, x, taps):
        out = host.empty(x.shape, torch.float32)
        with host.kernel("convolve", grid=[x.shape[0], tile.ceil_div(x.shape[1] + 2, 64)]) as (batch, block):
            first = block * 64 - 2  # So the store starts before the first row too.
            total = tile.Variable(tile.cast(x.box([batch, first, -3], [1, 64, 64]).load(), torch.float32))
            with tile.loop(0, 3, carry=[total]) as back:
                weights = taps.box([back, 0, 0], [1, 64, 64]).load()
                with tile.staged(x.box([batch, first - back, 0], [1, 64, 64])) as rows:
                    total.set(tile.dot(rows, weights, total))
            out.box([batch, first, 0], [1, 64, 64]).store(total)
        return out

    types = tile.TensorType(torch.float16, ["batch", "length", 64]), tile.TensorType(torch.float16, [3, 64, 64])
    x, taps = torch.randint(-3, 4, (2, 70, 64)).float(), torch.randint(-3, 4, (3, 64, 64)).float()
    padded = torch.nn.functional.pad(x, (3, 0, 2, 0))
    expected = padded[:, 2:, :64] + sum(padded[:, 2 - back :, 3:][:, :70] @ taps[back] for back in range(3))
    with backend.selected():
        found = tile.compile(convolve, *types)(*backend.place((x.half(), taps.half())))
    assert torch.equal(found.cpu(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_75", pytest.param("gfx950", marks=pytest.mark.iree)])
def test_the_variant_uses_the_matrix_cores_and_does_not_spill(example, target):
    [kernel] = example["build"](torch.float16, 4, 2, 64, target).kernels
    assert re.search("mma.sync|v_mfma", kernel.assembly) and not kernel.spill_bytes


def spread(host, x, y):
    """Two kernels with a workspace between them, a branch, and two results."""
    sums, logs = (host.empty([x.shape[0], 1], torch.float32) for _ in range(2))
    blocks = tile.ceil_div(x.shape[0], 16)
    with host.kernel("sum", [blocks], warps=1) as (block,):
        both = x.box([block * 16, 0], [16, 32]).load() + y.box([block * 16, 0], [16, 32]).load()
        sums.box([block * 16, 0], [16, 1]).store(tile.reduce(both, "sum") - tile.reduce(both, "min"))
    with host.kernel("log", [blocks], warps=1) as (block,):
        found = tile.Variable(sums.box([block * 16, 0], [16, 1]).load())
        with tile.when(block > 0, carry=[found]):
            found.set(tile.log(found))
        logs.box([block * 16, 0], [16, 1]).store(found)
    return sums, logs


@on(EMULATORS[2], GPUS[0], quick=True)
def test_several_kernels_make_a_program_like_any_other(backend, tmp_path):
    tile.compile(spread, ROWS, ROWS, target=backend.target).save(tmp_path / "spread")
    program = trilith.load(tmp_path / "spread", target=backend.target)
    x, y = torch.rand(2, 20, 32, device=backend.device)
    sums, logs = program(x, y)
    assert_close(sums, (x + y).sum(1, keepdim=True) - (x + y).amin(1, keepdim=True))
    assert_close(logs, torch.cat([sums[:16], sums[16:].log()]))
    with pytest.raises(ValueError, match=r"y: expected the rows of x \(x has shape \[20, 32\], y has shape \[3, 32\]"):
        program(x, y[:3])
    with pytest.raises(NotImplementedError, match=r"tile_spread_.* with a torch\.autograd\.Function"):
        program(x.clone().requires_grad_(), y)[0].sum().backward()


def with_body(body):
    def function(host, x):
        result, rows = host.empty(x.shape, x.dtype), x.shape[0]
        with host.kernel("body", [1]):
            body(host, x, result, rows)
        return result

    return function


def odd_box(host, x, result, rows):
    result.box([0, 0], [16, 24]).store(x.box([0, 0], [16, 24]).load())


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (with_body(odd_box), trilith.CompileError, rf"py:{inspect.getsourcelines(odd_box)[1] + 1}:.*powers of two"),
        (with_body(lambda host, x, *_: x.box([0], [16, 32])), ValueError, "1 origins and 2 extents, expected 2"),
        (lambda host, x: None, TypeError, "or None if it updates an argument"),
        (with_body(lambda host, x, *_: host.empty([1], x.dtype)), ValueError, "host.empty inside a kernel"),
        (with_body(lambda host, x, _, rows: x.shape[0] + rows), TypeError, "i32 and index, .* `shape` again"),
        (with_body(lambda host, x, *_: bool(x.read(0, 0) > 0)), TypeError, "use `when` or `where`"),
        (lambda host, x: x.read(0, 0), ValueError, "used on the host"),
        (lambda host, x: x, TypeError, "expected tensors from host.empty"),
        (lambda host, x: host.empty([1], torch.float64), TypeError, "dtype: found torch.float64"),
        (lambda host: None, TypeError, "too many positional arguments"),
    ],
)
def test_a_mistake_is_named(function, error, message):
    with pytest.raises(error, match=message):
        tile.compile(function, ROWS, target="sm_80")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda v: v * tile.iota([1, 32], 1), "found operands of f32 and i32, expected one dtype: `cast`"),
        (lambda v: v < tile.iota([1, 32], 1), "found operands of f32 and i32, expected one dtype: `cast`"),
        (lambda v: tile.iota([1, 32], 1) * 0.5, "found 0.5 beside a value of i32, .* `cast`"),
        (lambda v: tile.iota([1, 32], 1) / 2, "found operands of i32, expected floats: `cast`"),
        (lambda v: v * torch.ones(32), "found an operand of type Tensor, .* as an argument"),
        (lambda v: torch.ones(32) * v, "found an operand of type Tensor, .* as an argument"),
        (lambda v: v**0.5, "found an exponent 0.5, expected a whole one from 1 to 8: use `sqrt`"),
        (lambda v: v.exp(), r"'Value' object has no attribute 'exp': .* tile\.exp\(value\)"),
        (lambda v: v[0], "'Value' object is not subscriptable"),
    ],
)
def test_a_wrong_formula_is_located_and_explained(formula, message):
    with pytest.raises(
        (TypeError, AttributeError), match=rf"extension\.py:{formula.__code__.co_firstlineno}: {message}"
    ):
        tile.compile(with_body(lambda host, x, *_: formula(x.box([0, 0], [1, 32]).load())), ROWS, target="sm_80")


def test_whole_powers():
    def polynomial(host, x, result, rows):
        v = x.box([0, 0], [1, 32]).load()
        result.box([0, 0], [1, 32]).store(v**3 - v**2.0 + v**1)

    x = torch.arange(-16.0, 16)[None]
    assert torch.equal(tile.compile(with_body(polynomial), ROWS, target="sm_80")(x), x**3 - x**2 + x)


def test_arguments_are_checked_against_the_target():
    with pytest.raises(TypeError, match=r"y: found torch\.bfloat16, .* sm_75 has no bfloat16"):
        tile.compile(spread, ROWS, tile.TensorType(torch.bfloat16, [1]), target="sm_75")
    with pytest.raises(TypeError, match=r"x: found Tensor, expected a trilith\.tile\.TensorType"):
        tile.compile(spread, torch.ones(1), ROWS, target="sm_75")


def test_a_number_fills_a_box():
    def fill(host, x):
        out = host.empty([16, 32], x.dtype)
        with host.kernel("fill", [1]):
            out.box([0, 0], [16, 32]).store(1.5)
        return out

    assert torch.equal(tile.compile(fill, ROWS, target="sm_80")(torch.zeros(1, 32)), torch.full((16, 32), 1.5))
