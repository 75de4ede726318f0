"""Paths as people type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """As a shell would: `~name` stays as it is if there is no such user, where pathlib raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
