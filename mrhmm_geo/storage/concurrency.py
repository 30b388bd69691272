"""Overlap the latency of requests to remote storage."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_CONCURRENT_REQUESTS = 48
"""Requests for metadata in flight. More hide more latency, but load the server."""


def map_requests(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    is_concurrent: bool,
    thread_count: int = MAX_CONCURRENT_REQUESTS,
) -> list[Result]:
    """Return `function(item)` for each item in order, on `thread_count` threads if `is_concurrent`.

    Local files are best read serially, because their threads would only compete for the GIL.
    """
    items = list(items)
    if not is_concurrent or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
