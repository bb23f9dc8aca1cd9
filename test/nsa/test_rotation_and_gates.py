"""`rotate` and `branch_gates`, against formulas in float64."""

import gc
import weakref

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, on, parameter
from trilith.nsa import branch_gates, rotate

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def turned(x, positions, theta):
    half = x.shape[3] // 2
    angles = positions[..., None, None] * theta ** -(torch.arange(half).double() / half)
    pairs = torch.complex(*x.double().chunk(2, 3)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([pairs.real, pairs.imag], 3)


def in_turn(cases):
    """Each case, whose first element is a dtype, on the reference, on one emulated target and on the GPU."""
    chosen = [
        (each, case) for case, own in zip(cases, EMULATORS * 2, strict=False) for each in (REFERENCE, own, GPUS[0])
    ]
    return [parameter(backend, *case, quick=True) for backend, case in chosen]


@pytest.mark.parametrize(
    ("backend", "dtype", "heads", "width", "theta", "packed"),
    in_turn(
        [
            (BF16, 64, 128, 1e4, False),
            (F32, 4, 128, 1e6, True),
            (F16, 3, 6, 100.0, True),
            (F32, 37, 96, 12345.678, False),
            (F32, 1, 2, 1.0, False),
            (F16, 2, 300, 1e4, True),
        ]
    ),
)
def test_rotation_and_its_gradient_at_far_positions(backend, dtype, heads, width, theta, packed):
    offsets = torch.tensor([0, 1_000_003, 2**31 - 3], dtype=torch.int32 if packed else torch.int64)
    x, upstream = torch.randn(2, *((1, 7) if packed else (3, 4)), heads, width).to(dtype)
    options, positions = {"offsets": offsets}, offsets[:, None] + torch.arange(4)
    if packed:  # with an empty sequence, and a row past the last
        options = {"offsets": offsets[[0, 0, 1, 2]], "cu_seqlens": torch.tensor([0, 1, 1, 2, 6])}
        positions = torch.cat([positions[:2, 0], positions[2], positions[0, :1]])
    found = backend.run(rotate, x.requires_grad_(), theta, **options)
    assert_close(found, turned(x, positions, theta))
    assert_close(torch.autograd.grad(found, x, upstream.to(found.device))[0], turned(upstream, -positions, theta))


@pytest.mark.parametrize(("backend", "dtype", "heads"), in_turn([(BF16, 64), (F32, 3), (F16, 1), (F32, 16)]))
def test_gates_and_their_gradient_with_one_unused(backend, dtype, heads):
    logits = (torch.randn(2, 9, heads, 3) * 4).to(dtype)
    logits[0, 0, 0], logits[1, 0, 0] = torch.inf, -torch.inf
    exact = logits.double().requires_grad_()
    found, expected = backend.run(branch_gates, logits.requires_grad_()), exact.sigmoid().unbind(3)
    for gates in (found, expected):
        (gates[0] + 2 * gates[2]).sum().backward()
    for ours, theirs in zip((*found, logits.grad), (*expected, exact.grad), strict=True):
        assert_close(ours, theirs)


@on(EMULATORS[1], GPUS[0], quick=True)
def test_training_does_not_keep_what_was_rotated(backend):
    x = torch.randn(1, 2, 4, 128, device=backend.device, requires_grad=True)
    with backend.selected():
        for function in (rotate, trilith.compile(lambda x: rotate(x), x)):
            memory = weakref.ref((doubled := x + x).untyped_storage())
            rotated = function(doubled)
            del doubled
            gc.collect()  # what compiling has left
            assert memory() is None
            assert_close(torch.autograd.grad(rotated, x, rotated)[0], 4 * x)


X = torch.zeros(2, 3, 1, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rotate(X[..., :3]), "x: found width 3, expected an even one"),
        (lambda: rotate(X, 0.5), "theta: found 0.5, expected 1 or more"),
        (lambda: rotate(X, offsets=torch.zeros(3).int()), "offsets: found request count 3, expected 2"),
        (lambda: rotate(X, offsets=5), "offsets: found int"),
        (lambda: rotate(X, cu_seqlens=torch.tensor([0, 3])), "x: found batch 2, expected 1"),
        (lambda: branch_gates(X), "logits: found branch count 4, expected 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
