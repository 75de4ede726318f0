from pydantic import Field, PositiveInt
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import FederationCommand, Limit
from fedfit.terminal import format_bytes, format_time, say_table
from fedfit_core.messages.admin import RoundStatus, TaskStatus
from fedfit_core.support.wording import amount


class Rounds(FederationCommand):
    round: CliPositionalArg[PositiveInt | None] = Field(None, description="List its updates")
    limit: Limit = 20

    def run(self) -> None:
        if self.round:
            tasks = self.admin.tasks(self.name, self.round)
            self.report(tasks, _show_tasks if tasks else "That round has given out no work.")
        else:
            self.report(self.admin.rounds(self.name, limit=self.limit or None), _show_rounds)


def _figure(value: float | None, form: str = "") -> str:
    return "" if value is None else format(value, form)


def _show_rounds(rounds: list[RoundStatus]) -> None:
    rows = (
        (
            one.number,
            format_time(one.closed_at) if one.closed_at else one.state,
            one.accepted,
            one.refused,
            _figure(one.clipped),
            _figure(one.loss, ".3f"),
            format_bytes(one.upload_bytes),
            format_bytes(one.download_bytes),
            f"thrown away: {one.flaw}" if one.flaw else "",
        )
        for one in rounds
    )
    headings = ("round", "closed", "accepted", "refused", "clipped", "loss", "up", "down", "")
    say_table(headings, rows, left=2, remark=True)


def _show_tasks(tasks: list[TaskStatus]) -> None:
    rows = (
        (
            task.device_id,
            task.device,
            task.state,
            task.rung,
            _figure(task.images, ","),
            _figure(task.loss, ".3f"),
            _figure(task.seconds, ".1f"),
            format_bytes(task.upload_bytes) if task.upload_bytes else "",
            task.reason
            or (f"counted {amount(task.staleness, 'round')} later" if task.staleness else ""),
        )
        for task in tasks
    )
    headings = ("id", "device", "update", "rung", "images", "loss", "seconds", "up", "")
    say_table(headings, rows, left=3, remark=True)
