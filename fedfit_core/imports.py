"""Import large libraries faster, in a process of fedfit's own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """The collector would walk a library's lasting objects again and again as they are made."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
