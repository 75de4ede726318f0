"""A device's profile: what this process can really use, and what set each limit."""

import math
import os
import platform
import shutil
from pathlib import Path

import psutil

from edge_sdk.resources import kernel, sensors
from edge_sdk.resources.kernel import ROOT, read_text
from fedfit_core.messages.protocol import DeviceProfile

# The features that decide which float and int8 kernels run, and whether torch starts at all.
_NOTABLE_FEATURES = (
    *("sse4_2", "avx", "avx2", "fma", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8"),
    *("asimd", "atomics", "asimdhp", "asimddp", "i8mm", "sve"),
)


def read_profile(folder: Path = Path(), root: Path = ROOT) -> DeviceProfile:
    """Free disk is that of `folder`. Kernel files are read under `root`."""
    cores = [(float(os.cpu_count() or 1), "host")]
    if hasattr(os, "sched_getaffinity"):
        cores.append((len(os.sched_getaffinity(0)), "affinity"))
    elif hasattr(psutil.Process, "cpu_affinity"):
        cores.append((len(psutil.Process().cpu_affinity()), "affinity"))
    usable_cores, cores_source = min([*cores, *kernel.cpu_limits(root)], key=lambda c: c[0])

    host = psutil.virtual_memory()
    limits = [kernel.MemoryLimit(host.total, host.available, "host"), *kernel.memory_limits(root)]
    tightest = min(limits, key=lambda limit: limit.limit_bytes)

    cpu = _cpu_info(root)
    features = f"{cpu.get('flags', '')} {cpu.get('Features', '')}".split()
    return DeviceProfile(
        cores=max(1, math.floor(usable_cores)),
        cores_bound_by=cores_source,
        memory_bytes=tightest.limit_bytes,
        memory_bound_by=tightest.source,
        available_memory_bytes=min(limit.available_bytes for limit in limits),
        system=platform.system() or "unknown",
        machine=platform.machine() or "unknown",
        board=_label(_board(root)),
        cpu=_label(cpu.get("model name", "") if cpu else platform.processor()),
        cpu_features=tuple(feature for feature in _NOTABLE_FEATURES if feature in features),
        battery=sensors.read_battery(root),
        temperature_celsius=sensors.read_temperature(root),
        throttling=sensors.read_throttling(root),
        free_disk_bytes=_free_disk(folder),
    )


def _cpu_info(root: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in read_text(root / "proc/cpuinfo").splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _board(root: Path) -> str:
    # cpuinfo's "Hardware" line says BCM2835 on every Pi.
    return (
        read_text(root / "sys/firmware/devicetree/base/model")
        or read_text(root / "proc/device-tree/model")
        or read_text(root / "sys/class/dmi/id/product_name")
    )


def _label(text: str) -> str | None:
    return "".join(filter(str.isprintable, text)).strip()[:200] or None


def _free_disk(folder: Path) -> int | None:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return None
