"""NSA's calls that are several composite ops in one program.

A recipe names its steps through `apply`, which builds an op or runs its reference. So the float64 `gradcheck` tests
the very wiring that the kernels get. `given` holds a call's arguments, without those that are None.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Apply: TypeAlias = Callable[..., Sequence[Any]]
Given: TypeAlias = Mapping[str, Any]


class Recipe(NamedTuple):
    steps: Callable[[Apply, Given], Mapping[str, Any]]
    results: Callable[[Given], Sequence[str]]  # which of the values that the steps name are returned, in order

    def run(self, apply: Apply, given: Given) -> list[Any]:
        found = self.steps(apply, given)
        return [found[name] for name in self.results(given)]


def present(fields: Given) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _pick(given: Given, *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _branches(given: Given) -> list[str]:
    return ["cmp"] * ("g_cmp" in given) + ["swa"] * (given["window_size"] > 0) + ["slc"]


def _pools(given: Given) -> bool:
    return "g_cmp" in given and "k_cmp" not in given


def _keys_and_values(given: Given, branch: str) -> tuple[str, str]:
    if branch == "cmp" and _pools(given):
        return "k_pooled", "v_pooled"
    return (f"k_{branch}", f"v_{branch}") if f"k_{branch}" in given else ("k", "v")


def _branch(apply: Apply, known: Given, branch: str) -> tuple[str, dict[str, Any]]:
    """A branch's op, and the arguments that it shares with its backward op."""
    keys, values = _keys_and_values(known, branch)
    fields = {"k": known[keys], "v": known[values], **_pick(known, "q", "scale", "cu_seqlens", "cu_seqlens_k")}
    if branch == "cmp":
        (length,) = apply("length", tokens=known["k"])
        entries = _pick(known, "block_size", "entry_length", "stride", "cu_entries")
        return "nsa_compressed_attention", fields | entries | {"key_length": length}
    if branch == "swa":
        return "nsa_window_attention", fields | _pick(known, "window_size")
    if "indices" in known:  # The counts have cut these lists already.
        return "nsa_selected_attention", fields | {"block_indices": known["indices"], "block_size": known["block_size"]}
    return "nsa_selected_attention", fields | _pick(known, "block_indices", "block_counts", "slots", "block_size")


def _pooling(given: Given) -> dict[str, Any]:
    return {"block_size": given["block_size"], "cu_seqlens": given.get("cu_seqlens_k", given.get("cu_seqlens"))}


def _forward(apply: Apply, given: Given) -> dict[str, Any]:
    known = dict(given)
    if _pools(given):
        for name in "kv":
            (known[f"{name}_pooled"],) = apply("nsa_compress", x=given[name], **_pooling(given))
    outputs: list[Any] = []
    gates: list[Any] = []
    for branch in _branches(given):
        op, fields = _branch(apply, known, branch)
        gate = given.get(f"g_{branch}")
        if gate is None and outputs:  # An ungated selection branch adds the others to itself.
            (fields["addend"],) = apply("nsa_gated_combine", branches=outputs, gates=gates)
        known["output"], known[f"lse_{branch}"], known[f"o_{branch}"] = apply(op, **fields)
        outputs, gates = [*outputs, known["output"]], [*gates, gate]
        if branch == "cmp" and "block_indices" not in given:
            del fields["v"]
            lists = _pick(given, "block_counts", "slots")
            (known["indices"],) = apply("nsa_select_blocks", lse=known["lse_cmp"], **fields, **lists)
    if "g_slc" in given:
        (known["output"],) = apply("nsa_gated_combine", branches=outputs, gates=gates)
    return known


def _forward_results(given: Given) -> list[str]:
    names = ["output"] + ["indices"] * ("block_indices" not in given) + ["k_pooled", "v_pooled"] * _pools(given)
    names += [f"{result}_{branch}" for branch in _branches(given) for result in ("o", "lse")]
    if _branches(given) == ["slc"] and "g_slc" not in given:
        names.remove("o_slc")  # It is the output.
    return names


def _straight_through(apply: Apply, given: Given) -> dict[str, Any]:
    """The gradients that reach the compressed branch's inputs, and its lse, through the choice of blocks."""
    selected = {"attention": given["o_slc"], "lse": given["lse_slc"], "gate": given.get("g_slc")}
    _, fields = _branch(apply, given, "slc")
    (d_weights,) = apply("nsa_block_weights_backward", d_output=given["d_output"], **selected, **fields)
    _, fields = _branch(apply, given, "cmp")
    del fields["v"]
    lists = {"block_indices": given["indices"], "d_weights": d_weights}
    gradients = apply("nsa_importance_backward", lse=given["lse_cmp"], **lists, **fields)
    return dict(zip(("q", _keys_and_values(given, "cmp")[0], "lse_cmp"), gradients, strict=True))


def _backward(apply: Apply, given: Given) -> dict[str, Any]:
    """Each op adds the gradients so far to its own, so the sums need no kernel."""
    found = _straight_through(apply, given) if given.get("straight_through") else {}
    for branch in _branches(given):
        op, fields = _branch(apply, given, branch)
        keys, values = _keys_and_values(given, branch)
        found["q"], found[keys], found[values], found[f"g_{branch}"] = apply(
            f"{op}_backward",
            attention=given[f"o_{branch}"],
            lse=given[f"lse_{branch}"],
            d_output=given["d_output"],
            d_lse=found.get(f"lse_{branch}"),
            gate=given.get(f"g_{branch}"),
            dq_addend=found.get("q"),
            dk_addend=found.get(keys),
            dv_addend=found.get(values),
            **fields,
        )
        if branch == "cmp" and _pools(given):
            for name in "kv":
                gradients = {"d_pooled": found[f"{name}_pooled"], "addend": found.get(name)}
                (found[name],) = apply("nsa_compress_backward", x=given[name], **gradients, **_pooling(given))
    return found


def _backward_results(given: Given) -> list[str]:
    """A gradient goes by the name of its argument."""
    names = ["q", "k", "v", *(f"{kind}_{branch}" for branch in _branches(given) for kind in "kvg")]
    return [name for name in names if name in given]


def _combine_backward(apply: Apply, given: Given) -> dict[str, Any]:
    found = {}
    for number, (branch, gate) in enumerate(zip(given["branches"], given["gates"], strict=True)):
        gradients = apply("nsa_gate_backward", branch=branch, gate=gate, d_output=given["d_output"])
        found[f"branches[{number}]"], found[f"gates[{number}]"] = gradients
    return found


def _combine_backward_results(given: Given) -> list[str]:
    return [f"{name}[{number}]" for name in ("branches", "gates") for number in range(len(given[name]))]


GENERAL = Recipe(_forward, lambda given: ("output", "indices"))
TRAINING_FORWARD = Recipe(_forward, _forward_results)
TRAINING_BACKWARD = Recipe(_backward, _backward_results)
COMBINE_BACKWARD = Recipe(_combine_backward, _combine_backward_results)
