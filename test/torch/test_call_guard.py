"""A call that repeats the one before it skips its checks, and a call that differs in anything does not."""

import weakref

import pytest
import torch

import trilith
from trilith._torch import calls
from trilith._torch.operator import Operator
from trilith.dialect.fields import Axis, Count, Tensor


def refuse_negatives(fields):
    if fields["x"].min() < 0:
        raise ValueError("negative")


@pytest.fixture
def op(monkeypatch):
    """Calls an operator whose programs say what they were compiled for, and which the dispatcher only names."""
    rule = Tensor((Axis("batch", dynamic=True, least=0), Axis("width")), optional=True)
    parameters = {"x": rule, "count": Count(0), "y": rule}

    def compile_call(operator, fields, target):
        described = [(tuple(x.shape), x.stride(), x.dtype) for _, x, _ in operator.operands(fields)]
        compiled_for = target, fields["count"], described
        return lambda *inputs: (compiled_for, [id(each) for each in inputs])

    operator = Operator(
        "probe",
        parameters,
        1,
        lambda fields: "meta",
        lambda **_: "reference",
        None,
        refuse_negatives,
        compile=compile_call,
    )
    monkeypatch.setattr(calls, "_dispatch", lambda operator, arguments: "dispatcher")
    with trilith.emulate("sm_80"):
        yield lambda *arguments: calls.call(operator, *arguments)


def ones(*shape, **options):
    return torch.ones(shape or (2, 4), **options)


def outcome(op, arguments):
    try:
        return op(*arguments)
    except (TypeError, ValueError) as error:
        return str(error)


@pytest.mark.parametrize("y", [None, ones()])
def test_a_repeated_call_runs_on_its_own_tensors_without_a_signature(op, monkeypatch, y):
    compiled_for, _ = op(ones(), 1, y)
    monkeypatch.setattr(calls, "_describe", lambda *_: pytest.fail("took the long way"))
    x = ones()
    assert op(x, 1, y) == (compiled_for, [id(each) for each in (x, y) if each is not None])


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "shape": lambda: (ones(3, 4), 1, ones(3, 4)),
    "one shape": lambda: (ones(), 1, ones(2, 5)),
    "rank": lambda: (ones(), 1, ones(2, 4, 1)),
    "strides": lambda: (ones(), 1, ones(4, 2).t()),
    "dtype": lambda: (ones(), 1, ones(dtype=torch.float16)),
    "device": lambda: (ones(), 1, ones(device="meta")),
    "layout": lambda: (ones(), 1, ones().to_sparse()),
    "compressed": lambda: (ones(), 1, ones().to_sparse_csr()),
    "nested": lambda: (ones(), 1, torch.nested.nested_tensor([ones(4), ones(4)])),
    "subclass": lambda: (ones(), 1, ones().as_subclass(Subclass)),
    "gradient": lambda: (ones(), 1, ones(requires_grad=True)),
    "absent": lambda: (ones(), 1, None),
    "count": lambda: (ones(), 2, ones()),
    "float": lambda: (ones(), 1.0, ones()),
    "bool": lambda: (ones(), True, ones()),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("change", CHANGES)
def test_a_call_that_differs_ends_as_if_it_came_first(op, change):
    arguments = CHANGES[change]()
    alone = outcome(op, arguments)
    compiled_for, _ = op(ones(), 1, ones())
    assert outcome(op, arguments) == alone
    assert alone[0] != compiled_for


def test_a_repeated_call_heeds_the_target_the_grad_mode_and_the_environment(op, monkeypatch):
    weight = torch.nn.Parameter(-ones())
    with torch.no_grad():
        assert op(weight, 1, None)[0][0] == "sm_80"
        with trilith.emulate("sm_75"):
            assert op(weight, 1, None)[0][0] == "sm_75"
        assert op(weight, 1, None)[0][0] == "sm_80"
    assert op(weight, 1, None) == "dispatcher"
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    with torch.no_grad(), pytest.raises(ValueError, match="negative"):
        op(weight, 1, None)


def test_keeps_no_tensor_alive(op):
    x = ones()
    op(x, 1, None)
    reference = weakref.ref(x)
    del x
    assert reference() is None
