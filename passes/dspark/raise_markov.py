"""`base + table[ids] @ projection` is DSpark's Markov correction, and its argmax is a greedy draft of one token."""

from typing import NamedTuple

from trilith.dialect import dspark, torch
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import FLOAT_TYPES
from trilith.dialect.structure import emit, name_of
from trilith.dialect.torch import TensorType, is_literal, known_type, operands_of, type_of
from trilith.passes.raising import readers, sole_reader

_CONVERSION = "prims.convert_element_type"
_DTYPE_NUMBERS = {"si32": 3, "si64": 4}  # torch's


class _Correction(NamedTuple):
    base: Value
    ids: Value
    table: Value
    projection: Value
    vocabulary_major: bool
    wraps: bool  # A negative id counts from the table's end.


def raise_markov(op: ir.OpView) -> ir.OpView | None:
    """`op` is the addition."""
    correction = next(filter(None, (_match(*each) for each in _terms(op))), None)
    if correction is None:
        return None
    element = known_type(correction.base).element
    last = op if known_type(op.result).element == element else sole_reader(op.result, _CONVERSION)
    if last is None or type_of(last.result) != known_type(correction.base):
        return None
    argmax = sole_reader(last.result, "aten.argmax")
    greedy = argmax is not None and is_literal(argmax.operands[1], 1, -1) and is_literal(argmax.operands[2], False)
    greedy = greedy and known_type(correction.ids).element == "si64"  # A draft's tokens have the type of its anchors.
    last = argmax if greedy else last
    with ir.InsertionPoint(last):
        last.result.replace_all_uses_with((_draft if greedy else _logits)(correction, known_type(last.result)))
    return last


def _terms(op: ir.OpView) -> list[tuple[Value, Value, Value, bool]]:
    """Each way to read `op` as base + rows @ matrix, with whether the matrix is given transposed."""
    operands = list(op.operands)
    if name_of(op) == "torch.aten.linear":
        return [(operands[2], operands[0], operands[1], True)]
    if name_of(op) == "torch.aten.addmm":
        base, rows, matrix, *factors = operands
        return [(base, rows, matrix, False)] if all(is_literal(factor, 1) for factor in factors) else []
    found = []
    for base, product in (operands[:2], operands[1::-1]) if is_literal(operands[2], 1) else ():
        scaled, product = product, _unscaled(product)
        if len(readers(scaled)) != 1 or len(readers(product)) != 1:  # It would be computed twice.
            continue
        if factors := operands_of(product, "aten.mm", "aten.matmul"):
            found.append((_unscaled(base), factors[0], factors[1], False))
        elif (factors := operands_of(product, "aten.linear")) and is_literal(factors[2], None):
            found.append((_unscaled(base), factors[0], factors[1], True))
    return found


def _unscaled(value: Value) -> Value:
    """torch decomposes addmm into products with its factors, even where these are 1."""
    found = operands_of(value, "aten.mul.Scalar")
    return found[0] if found and is_literal(found[1], 1) else value


def _match(base: Value, rows: Value, matrix: Value, transposed: bool) -> _Correction | None:
    widened = [operands_of(each, _CONVERSION) for each in (base, rows, matrix)]
    if all(widened) and (wide := type_of(base)) and wide.element == "f32":
        base, rows, matrix = (each[0] for each in widened)
    if (original := torch.transposed_matrix(matrix)) is not None:
        matrix, transposed = original, not transposed
    gathered = _gather(rows)
    if gathered is None:
        return None
    table, ids, wraps = gathered
    correction = _Correction(base, ids, table, matrix, transposed, wraps)
    return correction if _fits(correction) else None


def _gather(rows: Value) -> tuple[Value, Value, bool] | None:
    if found := operands_of(rows, "aten.embedding"):
        return found[0], found[1], False
    if (found := operands_of(rows, "aten.index_select")) and is_literal(found[1], 0, -2):
        return found[0], found[2], False
    if (found := operands_of(rows, "aten.index.Tensor")) and len(
        ids := operands_of(found[1], "prim.ListConstruct")
    ) == 1:
        return found[0], ids[0], True
    return None


def _fits(correction: _Correction) -> bool:
    """Whether nothing is broadcast or promoted, and the weights' sizes are static."""
    base, ids, table, projection = map(type_of, correction[:4])
    if not (base and ids and table and projection) or ids.element not in _DTYPE_NUMBERS:
        return False
    if base.element not in FLOAT_TYPES or not base.element == table.element == projection.element:
        return False
    if [len(each.sizes) for each in (base, ids, table, projection)] != [2, 1, 2, 2]:
        return False
    rank, vocabulary = reversed(projection.sizes) if correction.vocabulary_major else projection.sizes
    return all((*table.sizes, vocabulary)) and table.sizes[1] == rank and base.sizes == (*ids.sizes, vocabulary)


def _operands(correction: _Correction) -> list[Value]:
    """Those after the base.

    To DSpark's ops an id outside the table means no correction. So the same gather first takes the ids from a list of
    the rows' numbers, which wraps or refuses each as PyTorch does.
    """
    table, like = correction.table, known_type(correction.ids)
    rows = known_type(table).sizes[0]
    options = [_DTYPE_NUMBERS[like.element], None, None, None]
    numbers = torch.create("aten.arange", [rows, *options], like._replace(sizes=(rows,)))
    if correction.wraps:
        listed = torch.create("prim.ListConstruct", [correction.ids], "!torch.list<optional<vtensor>>")
        ids = torch.create("aten.index.Tensor", [numbers, listed], like)
    else:
        ids = torch.create("aten.index_select", [numbers, 0, correction.ids], like)
    return [torch.to_builtin(each) for each in (ids, table, correction.projection)]


def _logits(correction: _Correction, result: TensorType) -> Value:
    operands, base = _operands(correction), torch.to_builtin(correction.base)
    return torch.to_torch(dspark.MarkovLogits(base, *operands, correction.vocabulary_major).result, result)


def _draft(correction: _Correction, result: TensorType) -> Value:
    (requests, vocabulary), element = known_type(correction.base)
    block = torch.create("aten.unsqueeze", [correction.base, 1], TensorType((requests, 1, vocabulary), element))
    operands = [torch.to_builtin(block), *_operands(correction)]
    draft = dspark.Draft(*operands, vocabulary_major=correction.vocabulary_major)
    # A draft passes over NaN, and argmax takes the first.
    tokens = torch.to_torch(draft.tokens)
    like = known_type(tokens)
    operands = [torch.to_torch(draft.logits), torch.constant(2), torch.constant(False)]
    highest, place = emit("torch.aten.max.dim", operands, [like._replace(element="f32").torch, like.torch]).results
    is_nan = torch.create("aten.isnan", [highest], like._replace(element="i1"))
    return torch.create("aten.squeeze.dim", [torch.create("aten.where.self", [is_nan, place, tokens], like), 1], result)
