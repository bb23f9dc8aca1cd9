"""What the ops that sample share: where their noise comes from, and which tokens they may draw."""

from trilith.dialect.dspark.base import REQUESTS, VOCABULARY, check_needs
from trilith.dialect.dspark.constants import FILTER_ORDERS, WIDEST_FILTERED
from trilith.dialect.fields import INTEGERS, Choice, Tensor
from trilith.dialect.spec import Declaration, expect

FILTERS = "top_k", "top_p", "min_p"

_INTEGERS = Tensor((REQUESTS,), INTEGERS, optional=True, added=True)


class Seeded(Declaration):
    """For an op with a `temperature` and a `seed`. `seeds` take the place of that seed and of the request's number."""

    seeds = _INTEGERS
    positions = _INTEGERS  # in the text, of the op's position 0

    def check(self) -> None:
        super().check()
        for name in ("seed", "seeds", "positions"):
            check_needs(self, name, "temperature")
        if self.seeds is None:
            check_needs(self, "temperature", "seed")
        expect(self.seed is None or self.seeds is None, "seed and seeds", "both", "one of them")


class Filtered(Declaration):
    """For an op with a `temperature`. Each filter drops the logits below some cutoff, and none for a greedy request."""

    top_k = _INTEGERS
    top_p = Tensor((REQUESTS,), ("f32",), optional=True, added=True, typical=(0.9, 0.0))
    min_p = Tensor((REQUESTS,), ("f32",), optional=True, added=True, typical=(0.05, 0.0))
    filter_order = Choice(FILTER_ORDERS, default=FILTER_ORDERS[0], added=True)

    @property
    def has_filters(self) -> bool:
        return any(getattr(self, name) is not None for name in FILTERS)

    def check(self) -> None:
        super().check()
        for name in FILTERS:
            check_needs(self, name, "temperature")
        if self.has_filters:
            columns, most = self.size(VOCABULARY), f"at most {WIDEST_FILTERED} with top_k, top_p or min_p"
            expect(columns <= WIDEST_FILTERED, self.holder(VOCABULARY), f"vocabulary size {columns}", most)
