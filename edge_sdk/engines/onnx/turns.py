"""Share work among threads. The runtime and NumPy both let go of Python's lock while they work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")


def in_turns(tasks: Sequence[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """In order. No more results wait than there are threads, of which the caller's is one."""
    for start in range(0, len(tasks), threads):
        first, *others = tasks[start : start + threads]
        running = [_pool(threads - 1).submit(copy_context().run, task) for task in others]
        yield first()
        yield from (one.result() for one in running)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)
