"""Follows docs/adding-an-op.md, in a process of its own since it adds to KDA: `python -m test.project.added_op`."""

import torch

import trilith
from test.project.pages import blocks
from trilith._driver.operators import declare
from trilith._torch.calls import invoke
from trilith.dialect import fields, kda, spec
from trilith.dialect.definition import Value
from trilith.kda._reference import forward
from trilith.language.arithmetic import ceil_div
from trilith.language.tiles import Ring, convert
from trilith.lowering import host
from trilith.lowering.products import warp_multiplier
from trilith.lowering.rules import lowers

if __name__ == "__main__":
    declaration, function, rule = blocks("docs/adding-an-op.md", "python")
    exec(declaration, declared := vars(fields) | vars(spec) | {"__name__": "trilith.dialect.kda.projecting"})
    kda.Project, forward.project = declared["Project"], lambda x, w: x @ w
    exec(function, public := {"kda": kda, "declare": declare, "invoke": invoke, "Tensor": torch.Tensor})
    vocabulary = {each.__name__: each for each in (lowers, warp_multiplier, ceil_div, Ring, convert)}
    exec(rule, vars(host) | vocabulary | {"kda": kda, "Value": Value})

    x, w = torch.randint(-3, 4, (300, 64)).half(), torch.randint(-3, 4, (64, 64)).half()
    with trilith.emulate("sm_80") as run:
        assert torch.equal(public["project"](x, w), x @ w)
    assert any("mma" in name for name in run.instructions)
    dx, dw = torch.ops.trilith.project_back(x.float(), w.float(), x.float())
    assert torch.equal(dx, x.float() @ w.float().T) and torch.equal(dw, x.float().T @ x.float())
