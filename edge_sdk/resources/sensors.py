"""Temperature, battery and throttling, and whether they allow training now."""

import logging
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from edge_sdk.resources.kernel import ROOT, read_int, read_text
from fedfit_core.messages.protocol import Battery

_CPU_SENSORS = ("cpu", "soc", "coretemp", "k10temp", "zenpower", "x86_pkg", "bcm2835", "acpitz")

# Bits 0 to 3 of a Pi's get_throttled. Bits 16 to 19 only say that it happened earlier.
_THROTTLE_BITS = ("undervoltage", "frequency capped", "throttled", "soft temperature limit")

logger = logging.getLogger(__name__)

# Without a gap, a device at its limit would start and stop every second.
_COOLING_CELSIUS = 5.0
_BOARD_CELSIUS, _COMPUTER_CELSIUS = 78.0, 95.0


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
