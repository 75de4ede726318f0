import argparse

from fedfit.admin import Admin
from fedfit.terminal import format_time, say_json, say_table


def run(arguments: argparse.Namespace) -> None:
    admin = Admin(arguments.url, ca_file=arguments.ca_file)
    if arguments.revoke:
        devices = [admin.revoke_device(arguments.name, arguments.revoke)]
    else:
        devices = admin.devices(arguments.name)
    if arguments.json:
        say_json([device.model_dump() for device in devices])
        return
    rows = (
        (
            device.id,
            device.name,
            "revoked" if device.revoked_at else format_time(device.last_seen_at),
            "" if device.rung is None else device.rung,
        )
        for device in devices
    )
    say_table(("id", "name", "last seen", "rung"), rows, left=3)
