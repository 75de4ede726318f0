"""What this process can really use of its device, and whether now is a good time to train.

psutil does not see a container's limits, so those come from the kernel's files.
"""

import logging
import math
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import psutil

from fedfit_core.messages.protocol import Battery, DeviceProfile

# The features that decide which float and int8 kernels run, and whether torch starts at all.
_NOTABLE_FEATURES = (
    *("sse4_2", "avx", "avx2", "fma", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8"),
    *("asimd", "atomics", "asimdhp", "asimddp", "i8mm", "sve"),
)

V1, V2 = "cgroup v1", "cgroup v2"

# Version 1 writes "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 2**60

# The files with limits, the file with the usage, and the page cache's key in memory.stat.
_MEMORY_FILES = {
    V1: (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_inactive_file"),
    V2: (["memory.max", "memory.high"], "memory.current", "inactive_file"),
}

ROOT = Path("/")

_CPU_SENSORS = ("cpu", "soc", "coretemp", "k10temp", "zenpower", "x86_pkg", "bcm2835", "acpitz")

# Bits 0 to 3 of a Pi's get_throttled. Bits 16 to 19 only say that it happened earlier.
_THROTTLE_BITS = ("undervoltage", "frequency capped", "throttled", "soft temperature limit")

logger = logging.getLogger(__name__)

# Without a gap, a device at its limit would start and stop every second.
_COOLING_CELSIUS = 5.0
_BOARD_CELSIUS, _COMPUTER_CELSIUS = 78.0, 95.0


def read_profile(folder: Path = Path(), root: Path = ROOT) -> DeviceProfile:
    """Free disk is that of `folder`. Kernel files are read under `root`."""
    cores = [(float(os.cpu_count() or 1), "host")]
    if hasattr(os, "sched_getaffinity"):
        cores.append((len(os.sched_getaffinity(0)), "affinity"))
    elif hasattr(psutil.Process, "cpu_affinity"):
        cores.append((len(psutil.Process().cpu_affinity()), "affinity"))
    usable_cores, cores_source = min([*cores, *cpu_limits(root)], key=lambda c: c[0])

    host = psutil.virtual_memory()
    limits = [MemoryLimit(host.total, host.available, "host"), *memory_limits(root)]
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
        battery=read_battery(root),
        temperature_celsius=read_temperature(root),
        throttling=read_throttling(root),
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


def memory_limits(root: Path) -> Iterator[MemoryLimit]:
    for source, folder in _folders(root, "memory"):
        limits, usage, cache = _MEMORY_FILES[source]
        found = [value for name in limits if (value := read_int(folder / name)) is not None]
        if found and (limit := min(found)) < _UNLIMITED_BYTES:
            # Usage counts the page cache, which the kernel gives back on demand.
            used = (read_int(folder / usage) or 0) - _statistic(folder / "memory.stat", cache)
            yield MemoryLimit(limit, max(0, limit - max(0, used)), source)


def cpu_limits(root: Path) -> Iterator[tuple[float, str]]:
    """In cores, each with its source."""
    for source, folder in _folders(root, "cpu"):
        if source == V2:
            quota, _, period = read_text(folder / "cpu.max").partition(" ")
        else:
            quota, period = (read_text(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period"))
        if quota.isdecimal() and period.isdecimal() and int(period):
            yield int(quota) / int(period), source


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


def read_temperature(root: Path) -> float | None:
    """The hottest processor sensor, in degrees Celsius."""
    sensors = [(zone / "type", zone / "temp") for zone in root.glob("sys/class/thermal/thermal*")]
    sensors += [
        (value.parent / "name", value) for value in root.glob("sys/class/hwmon/*/temp*_input")
    ]
    readings = [
        read_int(value)
        for name, value in sensors
        if any(known in read_text(name).lower() for known in _CPU_SENSORS)
    ]
    # A sensor with nothing attached reports nonsense.
    return max((r / 1000 for r in readings if r and -40_000 < r < 150_000), default=None)


def read_battery(root: Path) -> Battery | None:
    if sys.platform != "linux" and not (root / "sys").is_dir():
        reading = psutil.sensors_battery() if hasattr(psutil, "sensors_battery") else None
        return reading and Battery(percent=reading.percent, plugged_in=reading.power_plugged)
    # Scope "Device" is the battery of a mouse or a headset.
    supplies = [
        supply
        for supply in sorted(root.glob("sys/class/power_supply/*"))
        if read_text(supply / "type") == "Battery" and read_text(supply / "scope") != "Device"
    ]
    levels = [level for supply in supplies if (level := read_int(supply / "capacity")) is not None]
    if not levels:
        return None
    states = {read_text(supply / "status") for supply in supplies} - {"", "Unknown"}
    plugged_in = "Discharging" not in states if states else None
    return Battery(percent=sum(levels) / len(levels), plugged_in=plugged_in)


def read_throttling(root: Path) -> tuple[str, ...] | None:
    """What is slowing a Raspberry Pi right now."""
    bits = _ask_firmware()
    for monitor in root.glob("sys/class/hwmon/*") if bits is None else ():
        if read_text(monitor / "name") == "rpi_volt":
            bits = int(bool(read_int(monitor / "in0_lcrit_alarm")))
    # Only on old kernels: newer ones log a warning when this is read.
    for file in root.glob("sys/devices/platform/soc*/soc*firmware/get_throttled"):
        bits = read_int(file, 16) if bits is None else bits
    if bits is None:
        return None
    return tuple(name for bit, name in enumerate(_THROTTLE_BITS) if bits >> bit & 1)


def _ask_firmware() -> int | None:
    if program := shutil.which("vcgencmd"):
        # It needs the video group, which the kernel's files do not.
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):
            answer = subprocess.run([program, "get_throttled"], capture_output=True, timeout=2)
            return int(answer.stdout.partition(b"=")[2], 16)
    return None


def usual_heat_limit(root: Path) -> float:
    """A Pi throttles from 80 °C. A laptop is built to run at over 90, and has no device tree."""
    is_board = any(root.glob("sys/firmware/devicetree/base/model"))
    return _BOARD_CELSIUS if is_board else _COMPUTER_CELSIUS


class TrainingConditions:
    def __init__(
        self,
        max_celsius: float | Literal["auto"] | None,
        min_battery_percent: float | None,
        may_train: Callable[[], bool] | None,
        root: Path = ROOT,
        interval_seconds: float = 1.0,
    ) -> None:
        self._max_celsius = usual_heat_limit(root) if max_celsius == "auto" else max_celsius
        self._min_battery_percent = min_battery_percent
        self._may_train, self._root, self._interval = may_train, root, interval_seconds
        self._hot = False
        self._looked_at = -math.inf
        self._reason: str | None = None

    def obstacle(self) -> str | None:
        """Why training should wait, if it should."""
        if time.monotonic() - self._looked_at >= self._interval:
            self._reason = self._heat() or self._battery() or self._app()
            self._looked_at = time.monotonic()
        return self._reason

    def _heat(self) -> str | None:
        if self._max_celsius is None or (celsius := read_temperature(self._root)) is None:
            return None
        resume_at = self._max_celsius - _COOLING_CELSIUS
        self._hot = celsius > resume_at if self._hot else celsius >= self._max_celsius
        return f"the device is hot; training resumes at {resume_at:g} °C" if self._hot else None

    def _battery(self) -> str | None:
        if self._min_battery_percent is None:
            return None
        battery = read_battery(self._root)
        if battery and not battery.plugged_in and battery.percent < self._min_battery_percent:
            return f"the battery is below {self._min_battery_percent:g}% and not charging"
        return None

    def _app(self) -> str | None:
        try:
            allowed = self._may_train is None or self._may_train()
        except Exception:
            logger.exception("the may_train callback failed, which counts as a no")
            allowed = False
        return None if allowed else "the app's may_train callback says no"
