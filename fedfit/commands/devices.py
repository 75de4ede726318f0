import argparse

from fedfit.commands._admin import confirm, connect, report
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


def run_devices(arguments: argparse.Namespace) -> None:
    admin, name = connect(arguments), arguments.name
    if arguments.show:
        report(arguments, admin.device(name, arguments.show), _show_one)
    elif arguments.revoke:
        device = admin.device(name, arguments.revoke)
        confirm(arguments, f"shut out device {device.id}, {device.name!r}")
        report(arguments, admin.revoke_device(name, arguments.revoke), _show_one)
        if token := device.join_token_id:
            note(f"Its join token can admit it as a new device: fedfit token revoke {token}")
    elif arguments.erase:
        device = admin.device(name, arguments.erase)
        confirm(arguments, f"erase device {device.id}, {device.name!r}")
        admin.erase_device(name, device.id)
        report(arguments, device, f"Erased device {device.id}.")
    else:
        only = {"search": arguments.search, "state": arguments.state}
        found = admin.devices(name, limit=arguments.limit or None, **only)
        none = "No device matches." if any(only.values()) else "No device has joined."
        report(arguments, found, _show_all if found else none)
        if found and len(found) == arguments.limit:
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
        (
            key,
            *(
                "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
                for value in (used, limits[key])
            ),
        )
        for key, used in device.used
        if used is not None or limits[key] is not None
    ]
    if rows:
        say()
        say_table(("", "used", "budget"), rows)
