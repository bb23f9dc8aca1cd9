"""Writing the paper's variant to its cache, in place. A warp copies one row of a token, or of the entry it ends."""

import math

from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.nsa.decoding import GENERAL_CACHES, GeneralAppend
from trilith.language.arithmetic import Expr, clamp, loop, maximum, when, where
from trilith.language.tiles import unsigned
from trilith.lowering.cuts import boundary
from trilith.lowering.donation import take_over
from trilith.lowering.host import Host, KernelScope, Workgroup, size
from trilith.lowering.nsa.decoding.requests import Requests, cache_rows, check_requests
from trilith.lowering.nsa.sequences import pooled_starts
from trilith.lowering.rules import lowers

_MOST_COLUMNS = 1024  # loaded at once


@lowers(GeneralAppend)
def general_append(op: GeneralAppend, host: Host) -> list[Value]:
    check_requests(op)
    key_pages, value_pages, k_cmp_pages, v_cmp_pages, k_swa_pages, v_swa_pages = caches = [
        take_over(op, name, host) for name in GENERAL_CACHES
    ]
    tokens = (op.k, key_pages), (op.v, value_pages), (op.k_swa, k_swa_pages), (op.v_swa, v_swa_pages)
    entries, starts = ((op.k_cmp, k_cmp_pages), (op.v_cmp, v_cmp_pages)), op.cu_entries
    entry_count = size(op.k_cmp, 1)
    if starts is None and op.cu_seqlens is not None:
        starts = pooled_starts(host, op.cu_seqlens, size(op.k, 1), op.stride)

    with host.kernel("nsa_general_append", Workgroup(warps=1), size(op.k, 0) * size(op.k, 1) * len(caches)) as kernel:
        requests, row, job = Requests(kernel, op), kernel.item // len(caches), kernel.item % len(caches)
        request = requests.request_of(row)
        start, end = requests.first_row(request), requests.first_row(request + 1)
        # A request that overflows keeps the tokens that fit, since a rollback can make it sound again.
        length = clamp(requests.length(request), 0, requests.capacity + maximum(end - start, 0))
        position = maximum(length - (end - row), 0)
        is_token = (start <= row) & (row < end) & (length >= end - row) & (position < requests.capacity)
        page, offset = requests.pages(request, position // op.page_size), position % op.page_size

        place = cache_rows(page, requests.page_count, offset, op.page_size)
        for number, (new, pages) in enumerate(tokens):
            with when(is_token & (place >= 0) & (job == number)):
                _copy(kernel, new, row, pages, place)

        ends_entry = is_token & (place >= 0) & (position + 1 >= op.entry_length) & ((position + 1) % op.stride == 0)
        earlier = maximum(length - (end - start), op.entry_length - 1) // op.stride  # rows that no new token ends
        first, stop = _entry_rows(kernel, kernel.number(entry_count), starts, request)
        entry = first + (position // op.stride - earlier)
        place = cache_rows(page, requests.page_count, offset // op.stride, op.page_size // op.stride)
        for number, (new, pages) in enumerate(entries, len(tokens)):
            with when(ends_entry & (job == number)):
                _copy(kernel, new, entry, pages, place, is_given=entry < stop)
    return caches


def _entry_rows(kernel: KernelScope, rows: Expr, starts: Value | None, request: Expr) -> tuple[Expr, Expr]:
    """Where a request's rows of `k_cmp` start and stop."""
    if starts is None:
        return request * rows, (request + 1) * rows
    edges = kernel.buffer(starts)
    return boundary(edges, request, rows), boundary(edges, request + 1, rows)


def _copy(kernel: KernelScope, new: Value, row: Expr, pages: Value, place: Expr, is_given: Expr | None = None) -> None:
    source, cache, width = kernel.buffer(new, 2, 2), kernel.buffer(pages, 2, 2), math.prod(new.type.shape[2:])
    columns = min(next_power_of_two(width), _MOST_COLUMNS)
    with loop(0, width, columns) as column:
        loaded = source.box([unsigned(row), column], [1, columns]).load()
        stored = loaded if is_given is None else where(is_given, loaded, math.nan)
        cache.box([unsigned(place), column], [1, columns]).store(stored)
