"""Which request a new token belongs to, and where that request's tokens lie. No tensor's value is trusted."""

from trilith.dialect.nsa.decoding import Paged
from trilith.dialect.structure import name_of
from trilith.language.arithmetic import Expr, compare, maximum, where
from trilith.language.tiles import as_index
from trilith.lowering.cuts import boundary, last_at_most
from trilith.lowering.host import KernelScope, runtime_assert, size

MISSING = -2  # a row on a page that the cache does not have
_LONGEST = 2**30  # so that a position plus a few tiles still fits an i32


def check_requests(op: Paged) -> None:
    served = size(op.operands[0], 0) if op.cu_seqlens is None else size(op.cu_seqlens, 0) - 1
    runtime_assert(served == size(op.lengths, 0), f"{name_of(op)} needs new tokens for each request of 'lengths'")
    runtime_assert(
        capacity(op) <= _LONGEST, f"'page_table' of {name_of(op)} must hold at most {_LONGEST} tokens a request"
    )


def capacity(op: Paged) -> Expr:
    """The most tokens that a request can have."""
    return size(op.page_table, 1) * op.page_size


class Requests:
    """A kernel's view of the page table, the lengths and the boundaries. Rows count through the whole batch."""

    def __init__(self, kernel: KernelScope, op: Paged) -> None:
        self._page_size = op.page_size
        self._lengths, self._table = kernel.buffer(op.lengths), kernel.buffer(op.page_table, 2, 0)
        self._boundaries = None if op.cu_seqlens is None else kernel.buffer(op.cu_seqlens)
        self._rows = kernel.buffer(op.operands[0]).size(1)
        self._width, self.page_count = kernel.buffer(op.page_table).size(1), kernel.buffer(op.key_pages).size(0)

    @property
    def count(self) -> Expr:
        return self._lengths.size(0)

    @property
    def capacity(self) -> Expr:
        return self._width * self._page_size

    def first_row(self, request: Expr) -> Expr:
        return request * self._rows if self._boundaries is None else boundary(self._boundaries, request, self._rows)

    def request_of(self, row: Expr) -> Expr:
        """A row outside every packed request gets one that does not hold it."""
        return row // self._rows if self._boundaries is None else last_at_most(row, self.count, self.first_row)

    def length(self, request: Expr) -> Expr:
        """As it is given, and so perhaps negative or above `capacity`."""
        return as_index(self._lengths.read(request))

    def locate(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        """A row's request, its position there (-1 for padding), and how many of the cache's pages it may read.

        If the table cannot hold the request, each of its rows is a first token whose page is missing.
        """
        request = self.request_of(row)
        start, end, length = self.first_row(request), self.first_row(request + 1), self.length(request)
        fits = compare("below", length, self.capacity + 1)
        position = where(fits, maximum(length - (end - row), -1), 0)
        return request, where((start <= row) & (row < end), position, -1), where(fits, self.page_count, 0)

    def pages(self, request: Expr, numbers: Expr) -> Expr:
        """The table's entries for one page number or a column of them, as they are: `cache_rows` checks them."""
        places = request * self._width + numbers
        return self._table.gather(places, 0, 1) if places.shape else self._table.read(places, 0)


def cache_rows(pages: Expr, page_count: Expr, offsets: Expr, rows_a_page: int) -> Expr:
    """Rows of a cache, counted through all of its pages; `MISSING` where the page is not one of them."""
    pages = as_index(pages)
    return where(compare("below", pages, page_count), pages * rows_a_page + offsets, MISSING)
