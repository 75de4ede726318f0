from typing import Any

from pydantic import Field, PositiveInt

from fedfit.commands._admin import FederationCommand, Irreversible, Limit
from fedfit.terminal import (
    format_estimate,
    format_share,
    format_time,
    note,
    say,
    say_facts,
    say_table,
)
from fedfit_core.messages.admin import DeviceStatus
from fedfit_core.options import DeviceState


class Devices(Irreversible, FederationCommand):
    limit: Limit = 200
    search: str | None = Field(None, description="A part of the name")
    state: DeviceState | None = Field(None, description="List only these")
    show: PositiveInt | None = Field(None, description="This device's profile and budget")
    revoke: PositiveInt | None = Field(None, description="Shut this device out")
    erase: PositiveInt | None = Field(None, description="Delete all that is stored of it")

    def model_post_init(self, _: Any) -> None:
        self.allow_only_one("show", "revoke", "erase")

    def run(self) -> None:
        admin, name = self.admin, self.name
        if self.show:
            self.report(admin.device(name, self.show), _show_one)
        elif self.revoke:
            device = admin.device(name, self.revoke)
            self.confirm(f"shut out device {device.id}, {device.name!r}")
            self.report(admin.revoke_device(name, device.id), _show_one)
            if token := device.join_token_id:
                note(f"Its join token can admit it as a new device: fedfit token revoke {token}")
        elif self.erase:
            device = admin.device(name, self.erase)
            self.confirm(f"erase device {device.id}, {device.name!r}")
            admin.erase_device(name, device.id)
            self.report(device, f"Erased device {device.id}.")
        else:
            found = admin.devices(
                name, search=self.search, state=self.state, limit=self.limit or None
            )
            none = "No device matches." if self.search or self.state else "No device has joined."
            self.report(found, _show_all if found else none)
            if found and len(found) == self.limit:
                note(f"These are the first {len(found)}; --limit 0 lists all.")


def _show_all(devices: list[DeviceStatus]) -> None:
    rows = (
        (
            device.id,
            device.name,
            device.state,
            format_time(device.last_seen_at),
            "" if device.rung is None else device.rung,
            format_estimate(device.hold_out),
            device.reason or "",
        )
        for device in devices
    )
    headings = ("id", "name", "state", "last seen", "rung", "accuracy", "why not training")
    say_table(headings, rows, left=4, remark=True)


def _show_one(device: DeviceStatus) -> None:
    facts = {
        "device": f"{device.id}, {device.name}",
        "state": f"{device.state}: {device.reason}" if device.reason else device.state,
        "enrolled": format_time(device.enrolled_at),
        "last seen": format_time(device.last_seen_at),
        "epsilon spent": device.epsilon_spent,
        "trains rung": device.rung,
        "predicts with version": device.version,
        "hold-out accuracy": format_estimate(device.hold_out),
        "before personalising": format_share(device.hold_out_before),
        **{key.replace("_", " "): value for key, value in (device.profile or {}).items()},
    }
    say_facts({key: value for key, value in facts.items() if value not in (None, "", [])})
    limits = device.budget.model_dump()
    rows = [
        (key, _figure(used), _figure(limits[key]))
        for key, used in device.used
        if used is not None or limits[key] is not None
    ]
    if rows:
        say()
        say_table(("", "used", "budget"), rows)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
