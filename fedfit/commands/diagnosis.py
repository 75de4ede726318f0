"""The commands that describe this device and its installation."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from edge_sdk.worker.process import ILLEGAL_INSTRUCTION_EXITS
from fedfit.commands._command import ReportingCommand
from fedfit.terminal import format_bytes, say, say_facts, say_json
from fedfit_core.support.extras import CPU_TORCH, TORCH, has_extra, install_command

if TYPE_CHECKING:
    from fedfit_core.messages.protocol import Battery, DeviceProfile

_NO_SENSOR = "no sensor"
_SECONDS_ALLOWED = 180


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "absent", "warning", "failed"]
    detail: str
    remedy: str | None = None


class _Check(NamedTuple):
    name: str
    code: str
    """Exercises the library, and prints what it found."""
    packages: str
    extra: str | None = None
    on_old_processors: str = "try an earlier release of it"


_SPEC = """
from fedfit_core.creation import NewFederation
spec = NewFederation(name="doctor", classes=("a", "b")).to_spec()
"""

_CHECKS = (
    _Check(
        "numpy", "import numpy; numpy.linalg.inv(numpy.eye(9)); print(numpy.__version__)", "numpy"
    ),
    _Check(
        "pillow",
        "import io, PIL.Image as Image; Image.new('RGB', (8, 8)).save(io.BytesIO(), 'JPEG')\n"
        "print(Image.__version__)",
        "pillow",
    ),
    _Check(
        "sdk", "from edge_sdk import Device; print('imports')", "httpx pydantic psutil filelock"
    ),
    _Check(
        "sound",
        "import io, numpy, soundfile, soxr; samples = soxr.resample(numpy.ones(800), 8000, 16000)\n"
        "soundfile.write(io.BytesIO(), samples, 16000, format='FLAC')\n"
        "print(soundfile.__version__)",
        "soundfile soxr",
    ),
    _Check("onnx", "import onnx; print(onnx.__version__)", "onnx protobuf"),
    _Check(
        "onnxruntime",
        _SPEC + "from edge_sdk.personal.personalise import rehearse; rehearse(spec, 4, int8=True)\n"
        "from edge_sdk import jobs; from edge_sdk.worker import link\n"
        "jobs.measure_training(link.Link(), spec, 5)\n"
        "import onnxruntime; print(onnxruntime.__version__ + ', trains and predicts')",
        "onnxruntime",
        on_old_processors="1.21.0 is reported to fail on a Raspberry Pi 4: try another release",
    ),
    _Check(
        "torch",
        _SPEC + "import torch; from edge_sdk import jobs; from edge_sdk.worker import link\n"
        "jobs.measure_training(link.Link(), spec, 5, 1, jobs.Engine.TORCH)\n"
        "print(torch.__version__ + ', trains' + (', CUDA build' if torch.version.cuda else ''))",
        CPU_TORCH if sys.platform == "linux" else TORCH,
        extra="train",
        on_old_processors="2.4.0 and 2.10.0 are reported to fail on a Raspberry Pi 3 or 4: try "
        "another release, or uninstall it, as the default method needs no torch",
    ),
    _Check(
        "coordinator",
        "import fastapi, sqlite3, fedfit_coordinator.api.app, fedfit_coordinator.server\n"
        "assert sqlite3.sqlite_version_info >= (3, 35), 'SQLite must be 3.35 or later'\n"
        "print(f'FastAPI {fastapi.__version__}, SQLite {sqlite3.sqlite_version}')",
        "fastapi uvicorn sqlalchemy alembic",
        extra="coordinator",
    ),
)


class Profile(ReportingCommand):
    def run(self) -> None:
        from edge_sdk.resources import read_profile

        self.report(read_profile(), _show_profile)


class Doctor(ReportingCommand):
    def run(self) -> int:
        findings = []
        for finding in _examine():
            findings.append(finding)
            if not self.as_json:
                say(f"{finding.state:<8} {finding.check:<12} {finding.detail}")
                if finding.remedy:
                    say(f"{'':<21} -> {finding.remedy}")
        healthy = all(finding.state != "failed" for finding in findings)
        if self.as_json:
            say_json({"healthy": healthy, "checks": findings})
        return int(not healthy)


def _show_profile(profile: DeviceProfile) -> None:
    celsius, throttling = profile.temperature_celsius, profile.throttling
    disk = profile.free_disk_bytes
    say_facts(
        {
            "system": f"{profile.system} {profile.machine}",
            "board": profile.board or "unknown",
            "processor": profile.cpu or "unknown",
            "features": " ".join(profile.cpu_features) or "unknown",
            "cores": f"{profile.cores} (bound by {profile.cores_bound_by})",
            "memory": f"{format_bytes(profile.memory_bytes)} (bound by {profile.memory_bound_by}), "
            f"{format_bytes(profile.available_memory_bytes)} available",
            "battery": _describe_battery(profile.battery),
            "temperature": _NO_SENSOR if celsius is None else f"{celsius:.0f} °C",
            "throttling": _NO_SENSOR if throttling is None else ", ".join(throttling) or "none",
            "free disk": "unknown" if disk is None else format_bytes(disk),
        }
    )


def _describe_battery(battery: Battery | None) -> str:
    if battery is None:
        return "none"
    return f"{battery.percent:.0f}%" + (", plugged in" if battery.plugged_in else "")


def _examine() -> Iterator[Finding]:
    yield Finding("python", "ok", f"{sys.version.split()[0]}, 64-bit")
    for check in _CHECKS:
        if check.extra and not has_extra(check.extra):
            detail = f"the optional {check.extra!r} extra is not installed"
            yield Finding(check.name, "absent", detail, install_command(check.extra))
        else:
            yield _run(check)


def _run(check: _Check) -> Finding:
    """In a process of its own, so that a crash is a finding."""
    reinstall = f"pip install --force-reinstall {check.packages}"
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", check.code],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_ALLOWED,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        )
    except subprocess.TimeoutExpired:
        detail = f"no answer in {_SECONDS_ALLOWED} s"
        return Finding(check.name, "failed", detail, "free some memory: the device may be swapping")
    if result.returncode in ILLEGAL_INSTRUCTION_EXITS:
        detail = "illegal instruction: this build needs a newer processor"
        return Finding(check.name, "failed", detail, check.on_old_processors)
    if result.returncode:
        detail = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        return Finding(check.name, "failed", detail, reinstall)
    if "CUDA" in (found := result.stdout.strip()):
        return Finding(
            check.name,
            "warning",
            f"{found}: without --engine torch-gpu, the CPU build is enough and far smaller",
            reinstall,
        )
    return Finding(check.name, "ok", found)
