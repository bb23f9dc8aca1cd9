"""Integer polynomials, in which fusion states sizes, origins and offsets, and proves what it needs of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from typing import TypeAlias


@dataclass(eq=False)
class Symbol:
    """A number of which nothing is known, not even its sign."""

    order: int = field(default_factory=count().__next__, init=False)


class Natural(Symbol):
    """One that is not negative."""


Monomial: TypeAlias = tuple[Symbol, ...]
Term: TypeAlias = "Polynomial | Symbol | int"


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Iterable[Symbol], int]] = ()) -> None:
        summed: Counter[Monomial] = Counter()
        for symbols, coefficient in terms:
            summed[tuple(sorted(symbols, key=lambda symbol: symbol.order))] += coefficient
        self.terms: Mapping[Monomial, int] = {monomial: each for monomial, each in summed.items() if each}

    @classmethod
    def of(cls, term: Term) -> "Polynomial":
        if isinstance(term, Polynomial):
            return term
        return cls([((), term)] if isinstance(term, int) else [([term], 1)])

    @property
    def symbols(self) -> set[Symbol]:
        return {symbol for monomial in self.terms for symbol in monomial}

    @property
    def constant(self) -> int | None:
        return None if self.symbols else self.terms.get((), 0)

    @property
    def is_natural(self) -> bool:
        """Whether its form shows that it is not negative."""
        return all(each > 0 for each in self.terms.values()) and all(isinstance(s, Natural) for s in self.symbols)

    def substituted(self, rule: Callable[[Symbol], Term]) -> "Polynomial":
        factors = ([Polynomial.of(each), *map(rule, monomial)] for monomial, each in self.terms.items())
        return sum((reduce(Polynomial.__mul__, each, ONE) for each in factors), ZERO)

    def split(self, divisor: Term) -> tuple["Polynomial", "Polynomial"]:
        """`self == quotient * divisor + rest`, where the quotient takes each term that a one-term divisor divides."""
        if len(terms := Polynomial.of(divisor).terms) != 1:
            return ZERO, self
        [(symbols, factor)] = terms.items()
        quotient = Polynomial(
            ((Counter(monomial) - Counter(symbols)).elements(), each // factor)
            for monomial, each in self.terms.items()
            if Counter(symbols) <= Counter(monomial) and (each % factor == 0 or not monomial)
        )
        return quotient, self - quotient * divisor

    def over(self, divisor: Term) -> "Polynomial | None":
        """The quotient, if it is exact."""
        quotient, rest = self.split(divisor)
        return quotient if rest == 0 else None

    def __add__(self, other: Term) -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Term) -> "Polynomial":
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: Term) -> "Polynomial":
        others = Polynomial.of(other).terms.items()
        return Polynomial((left + right, a * b) for left, a in self.terms.items() for right, b in others)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial | Symbol | int) and self.terms == Polynomial.of(other).terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)
