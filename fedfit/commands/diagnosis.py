"""The commands that describe this device and its installation."""

from edge_sdk.resources import read_profile
from fedfit.commands._command import ReportingCommand
from fedfit.doctor import examine
from fedfit.terminal import format_bytes, say, say_facts, say_json
from fedfit_core.messages.protocol import Battery, DeviceProfile

_NO_SENSOR = "no sensor"


class Profile(ReportingCommand):
    def run(self) -> None:
        self.report(read_profile(), _show_profile)


class Doctor(ReportingCommand):
    def run(self) -> int:
        findings = []
        for finding in examine():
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
