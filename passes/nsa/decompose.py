"""Splits the whole NSA ops, forward and backward, into their primitives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.composite import tensor_size
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, users
from trilith.passes.base import Pass, PassError

_FORWARD = {"cmp": nsa.CompressedAttention, "swa": nsa.WindowAttention, "slc": nsa.SelectedAttention}
_BACKWARD = {"cmp": nsa.CompressedBackward, "swa": nsa.WindowBackward, "slc": nsa.SelectedBackward}


@dataclass(frozen=True)
class Decompose(Pass):
    """Rewrites NSA's whole ops and their backward ops as primitives, leaving out the branches that are off."""

    name = "nsa-decompose"

    def run(self, module: ir.Operation) -> None:
        # Backward ops go first, so that a forward op's results have only the users that need them.
        steps: dict[type[Any], Callable[[Any], Sequence[Value | None]]] = {
            nsa.CombineBackward: _terms,
            nsa.AttentionBackward: _backward,
            nsa.Whole: _forward,
        }
        for kind, decompose in steps.items():
            for op in ops_of(module, kind):
                with ir.InsertionPoint(op), op.location:
                    values = decompose(op)
                for old, new in zip(op.results, values, strict=True):
                    if new is not None:
                        old.replace_all_uses_with(new)
                op.operation.erase()


def _terms(op: nsa.CombineBackward) -> list[Value]:
    terms = [nsa.GateBackward(*term, op.d_result) for term in zip(op.branches, op.gates, strict=True)]
    return [each.d_branch for each in terms] + [each.d_gate for each in terms]


def _backward(op: nsa.AttentionBackward) -> list[Value]:
    gradients = _Branches(op).backward()
    return [gradients[like.field] for _, _, like in op.bound().outputs()]


def _forward(op: nsa.Whole) -> list[Value | None]:
    known = _Branches(op).forward()
    return [_result(op, name, known) if users(getattr(op, name)) else None for name, _, _ in op.bound().outputs()]


class _Branches:
    """`known` holds the op's operands, and the tensors of the forward pass by their names in `nsa.saving_attention`."""

    def __init__(self, op: nsa.Whole) -> None:
        self.op = op
        self.known = {each.field: each.value for each in op.bound().tensors()}
        self.names = ["cmp"] * (op.g_cmp is not None) + ["swa"] * (op.window > 0) + ["slc"]
        self.pools = op.g_cmp is not None and "k_cmp" not in self.known

    def forward(self) -> dict[str, Value]:
        op, known = self.op, self.known
        if self.pools:
            for name in "kv":
                known[f"{name}_pooled"] = nsa.Compress(known[name], op.cu_seqlens_k, op.block_size).result
        gated: list[tuple[Value, Value]] = []
        for name in self.names:
            fields, gate = self._fields(name), known.get(f"g_{name}")
            # An ungated selection branch adds the others to itself, which spares a tensor of ones.
            branch = _FORWARD[name](**fields, addend=_combine(gated) if gated and gate is None else None)
            known[f"o_{name}"], known[f"lse_{name}"] = branch.attention, branch.lse
            gated.append((branch.output, gate))
            if name == "cmp" and op.chooses and "indices" not in known:
                choice = {"most_slots": op.slots, "block_counts": op.block_counts}
                known["indices"] = nsa.SelectBlocks(**self._ranking(fields), **choice).result
        output = gated[-1][0] if op.g_slc is None else _combine(gated)
        return known | {"output": output} | ({} if op.chooses else {"indices": op.block_indices})

    def backward(self) -> dict[str, Value]:
        """The gradients, by their tensors' names. Each op adds those so far to its own, so the sums need no kernel."""
        op, known = self.op, self.known
        saved = [f"{kind}_{name}" for name in self.names for kind in ("o", "lse")]
        if not known.keys() >= {*saved, *["k_pooled", "v_pooled"] * self.pools}:
            self.forward()
        found = self._straight_through() if op.straight_through else {}
        for name in self.names:
            inputs = ("q", *self._keys_and_values(name))
            addends = {f"d{kind}_addend": found.get(each) for kind, each in zip("qkv", inputs, strict=True)}
            branch = _BACKWARD[name](**self._backward_fields(name), **addends, d_lse=found.get(f"lse_{name}"))
            found.update(zip((*inputs, f"g_{name}"), branch.results, strict=True))
            if name == "slc" and op.chooses:
                _mark_distinct(branch)
            if name == "cmp" and self.pools:
                for each in "kv":
                    operands = known[each], found[f"{each}_pooled"], found.get(each), op.cu_seqlens_k
                    found[each] = nsa.CompressBackward(*operands, op.block_size).result
        return found

    def _straight_through(self) -> dict[str, Value]:
        """The gradients that reach the compressed branch's inputs, and its lse, through the choice of blocks."""
        weights = nsa.BlockWeightsBackward(**self._backward_fields("slc"))
        lists = {"block_indices": self.known["indices"], "d_weights": weights.d_weights}
        importance = nsa.ImportanceBackward(**self._ranking(self._fields("cmp")), **lists)
        _mark_distinct(weights, importance)
        return {"q": importance.dq, self._keys_and_values("cmp")[0]: importance.dk, "lse_cmp": importance.d_lse}

    def _keys_and_values(self, name: str) -> tuple[str, str]:
        if name == "cmp" and self.pools:
            return "k_pooled", "v_pooled"
        return (f"k_{name}", f"v_{name}") if f"k_{name}" in self.known else ("k", "v")

    def _fields(self, name: str) -> dict[str, Any]:
        """What a branch's op shares with its backward op."""
        op, (k, v) = self.op, (self.known[each] for each in self._keys_and_values(name))
        fields = {"k": k, "v": v} | {each: getattr(op, each) for each in ("q", "cu_seqlens_q", "cu_seqlens_k", "scale")}
        if name == "swa":
            return fields | {"window": op.window}
        if name == "cmp":
            length, stride = (op.entry_length, op.stride) if isinstance(op, nsa.General) else [op.block_size] * 2
            entries = {"block_size": length, "stride": stride, "cu_entries": self.known.get("cu_entries")}
            return fields | entries | {"key_length": tensor_size(op.k, 1)}
        if op.chooses:  # The counts have cut these lists already.
            return fields | {"block_indices": self.known["indices"], "block_size": op.block_size}
        return fields | {each: getattr(op, each) for each in ("block_indices", "block_counts", "block_size", "slots")}

    def _backward_fields(self, name: str) -> dict[str, Any]:
        saved = {"attention": self.known[f"o_{name}"], "lse": self.known[f"lse_{name}"]}
        return self._fields(name) | saved | {"d_output": self.op.d_output, "gate": self.known.get(f"g_{name}")}

    def _ranking(self, compressed: dict[str, Any]) -> dict[str, Any]:
        """What an op that ranks blocks takes, from the fields of the compressed branch."""
        sizes = {"block_size": self.op.block_size, "entry_length": compressed["block_size"]}
        return {name: each for name, each in compressed.items() if name != "v"} | sizes | {"lse": self.known["lse_cmp"]}


def _combine(gated: list[tuple[Value, Value]]) -> Value:
    return nsa.GatedCombine(*zip(*gated, strict=True)).result


def _mark_distinct(*ops: Any) -> None:
    """The forward pass chose their lists, so no kernel has to look for repeats."""
    for op in ops:
        op.attributes[nsa.DISTINCT] = ir.UnitAttr.get()


def _result(op: nsa.Whole, name: str, known: dict[str, Value]) -> Value:
    if name not in known:
        raise PassError(op, f"has no '{name}' to give, since it does not compute that branch")
    if name == "indices" and (found := known[name].type) != op.indices.type:
        raise PassError(op, f"can give 'block_indices' back only if it is {op.indices.type}, found {found}")
    return known[name]
