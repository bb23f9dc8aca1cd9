"""The queries and the keys, normalised if the op asks, in the registers from which a warp multiplies them."""

from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, Variable, fma, when, where
from trilith.language.tiles import Shared, bound
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.inputs import squares_by_product


def scaled_rows(channels: Channels, name: str, raw: Shared) -> Expr:
    """Split in two, a factor of 16 bits rounds no more than one of f32. Few factors lack the range for that."""
    x = raw.load()
    if name == "k" and not channels.op.normalize:
        return x
    total = squares_by_product(channels.schedule.block_multiply, x, raw)
    scale = channels.query_scale(lambda: total) if name == "q" else 1
    factors = channels.usual_factors(name, total) * scale
    coarse, most = factors.to(x.element), 2.0**13 if element_info(x.element).lacks_range else 2.0**100
    rows = Variable(fma(x, coarse, x * (factors - coarse.to(f32())).to(x.element)))
    is_extreme = ~((abs(factors) >= 1 / most) & (abs(factors) <= most))
    with when(bound(is_extreme), carry=[rows]):
        x = raw.load()
        exact = x.to(f32()) * (channels.any_factors(name, total, x) * scale)
        rows.set(where(is_extreme, exact.to(x.element), rows))
    return rows.snapshot()
