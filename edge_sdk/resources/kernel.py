"""This process's peak memory, and the container limits that psutil does not see."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

V1, V2 = "cgroup v1", "cgroup v2"

# Version 1 writes "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 2**60

# The files with limits, the file with the usage, and the page cache's key in memory.stat.
_MEMORY_FILES = {
    V1: (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_inactive_file"),
    V2: (["memory.max", "memory.high"], "memory.current", "inactive_file"),
}

ROOT = Path("/")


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


class MemoryLimit(NamedTuple):
    limit_bytes: int
    available_bytes: int
    source: str


class CpuLimit(NamedTuple):
    cores: float
    source: str


def memory_limits(root: Path) -> Iterator[MemoryLimit]:
    for source, folder in _folders(root, "memory"):
        limits, usage, cache = _MEMORY_FILES[source]
        found = [value for name in limits if (value := read_int(folder / name)) is not None]
        if found and (limit := min(found)) < _UNLIMITED_BYTES:
            # Usage counts the page cache, which the kernel gives back on demand.
            used = (read_int(folder / usage) or 0) - _statistic(folder / "memory.stat", cache)
            yield MemoryLimit(limit, max(0, limit - max(0, used)), source)


def cpu_limits(root: Path) -> Iterator[CpuLimit]:
    for source, folder in _folders(root, "cpu"):
        if source == V2:
            quota, _, period = read_text(folder / "cpu.max").partition(" ")
        else:
            quota, period = (read_text(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period"))
        if quota.isdecimal() and period.isdecimal() and int(period):
            yield CpuLimit(int(quota) / int(period), source)


def _folders(root: Path, controller: str) -> Iterator[tuple[str, Path]]:
    """This process's cgroup and its ancestors. A hybrid host has both versions."""
    base = root / "sys/fs/cgroup"
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            mounts = [(V2, base), (V2, base / "unified")]
        elif controller in controllers.split(","):
            mounts = [(V1, base / name) for name in {controllers, controller}]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for source, mount in mounts:
            for ancestor in (own, *own.parents):
                yield source, mount / ancestor


def _statistic(path: Path, key: str) -> int:
    for line in read_text(path).splitlines():
        name, _, value = line.partition(" ")
        if name == key and value.isdecimal():
            return int(value)
    return 0


def peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # getrusage would report the parent's peak, which survives exec.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    elif sys.platform == "win32":  # noqa: RET505
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
