"""The bytes that each rank sends, against the formulas of docs/distributed.md."""

import torch
from torch.distributed import get_rank, get_world_size
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from test.dspark.draft_cases import Draft
from test.integrations.distributed.documented import bytes_sent
from test.integrations.distributed.draft_checks import by_vocabulary
from test.integrations.distributed.kda_checks import BY_TOKEN
from test.integrations.distributed.sharding import BATCH, HEADS, TOKENS, sharded
from test.kda.cases import Case as KdaCase
from test.nsa.cases import FLOATS
from test.nsa.cases import Case as NsaCase
from trilith._torch.registration import OPERATORS
from trilith.dspark import draft
from trilith.kda import chunk_kda
from trilith.nsa import parallel_nsa


class Traffic(TorchDispatchMode):
    """Counts what this rank sends to others, if the collectives run as rings. trilith's own ops compute nothing."""

    def __init__(self):
        super().__init__()
        self.sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then makes its own calls, which come back here.
        if operator := OPERATORS.get(op):
            return operator.allocate(operator.bind(args))
        name, ranks = op.__name__.partition(".")[0], get_world_size()
        if name == "all_gather_into_tensor":
            self.sent += args[0].nbytes * (ranks - 1)
        elif name == "reduce_scatter_tensor":
            self.sent += args[0].nbytes * (ranks - 1) / ranks
        elif name == "allreduce_":
            self.sent += 2 * args[0][0].nbytes * (ranks - 1) / ranks
        elif name == "alltoall_base_":
            self.sent += args[1].nbytes * (1 - args[4][get_rank()] / len(args[1]))
        else:
            assert "c10d" not in op.namespace or name in ("wait_tensor", "_wrap_tensor_autograd"), op
        return op(*args, **kwargs or {})


def forward_and_backward(op, arguments):
    leaves = [each.requires_grad_() for each in arguments.values() if isinstance(each, DTensor)]
    with Traffic() as forward:
        output = op(**arguments)
    with Traffic() as backward:
        torch.autograd.grad(output, leaves, output.detach())
    return forward.sent, backward.sent


def check_nsa_traffic():
    case = NsaCase(batch=4, keys=24, heads=(12, 4), widths=(7, 5), block_size=4, slots=3, dtype=torch.float32)
    sizes = {"N": get_world_size(), "B": 4, "T": 24, "Hq": 12, "Hk": 4, "Dk": 7, "Dv": 5, "n": 3, "e": 4}
    documented = tuple(bytes_sent(f"NSA {step}", **sizes) for step in ("forward", "backward"))
    for placement, expected in [(BATCH, (0, 0)), (HEADS, (0, 0)), (TOKENS, documented)]:
        assert forward_and_backward(parallel_nsa, sharded(case.arguments(), FLOATS, placement)) == expected


def check_kda_traffic():
    case = KdaCase("traffic", (8,) * 4, heads=4, value_heads=12, key_width=7, value_width=5, state=False)
    sizes = {"N": get_world_size(), "B": 4, "HV": 12, "K": 7, "V": 5}
    documented = tuple(bytes_sent(f"KDA {step}", **sizes) for step in ("forward", "backward"))
    with_state = documented[0] + bytes_sent("KDA final state", **sizes), documented[1]
    rows = [(BATCH, True, (0, 0)), (HEADS, True, (0, 0)), (TOKENS, False, documented), (TOKENS, True, with_state)]
    for placement, final, expected in rows:
        arguments = sharded(case.inputs(), BY_TOKEN, placement) | {"output_final_state": final}
        assert forward_and_backward(lambda **given: chunk_kda(**given)[0], arguments) == expected


def check_draft_traffic():
    arguments = by_vocabulary(Draft(requests=5, length=3, sampled=True, head="rnn", everything=True).arguments())
    with Traffic() as traffic:
        draft(**arguments)
    assert traffic.sent == bytes_sent("Draft", N=get_world_size(), R=5, K=3)
