"""Read kernel files that may be absent, forbidden or unreadable. All three are normal."""

from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0 \n")
    except (OSError, TypeError):  # Some drivers answer a read with EAGAIN, which gives None.
        return ""


def read_int(path: Path, base: int = 10) -> int | None:
    try:
        return int(read_text(path), base)
    except ValueError:
        return None
