"""The commands that list rounds, and list, score, keep and fetch versions."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import FederationCommand, Irreversible, Limit
from fedfit.commands._data import DATA, TableHints
from fedfit.terminal import (
    format_bytes,
    format_estimate,
    format_share,
    format_time,
    live_line,
    say,
    say_table,
)
from fedfit_core.options import ModelRequest
from fedfit_core.support.wording import amount

if TYPE_CHECKING:
    from fedfit_core.messages.admin import RoundStatus, TaskStatus, VersionStatus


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


class Versions(FederationCommand):
    limit: Limit = 20

    def run(self) -> None:
        self.report(self.admin.versions(self.name, limit=self.limit or None), _show_versions)


class Validation(TableHints, FederationCommand):
    data: Path | None = Field(None, description=f"{DATA}. It is uploaded")
    remove: bool = Field(False, description="Delete the set and its scores")

    def model_post_init(self, _: Any) -> None:
        self.allow_only_one("data", "remove", required=True)

    def run(self) -> None:
        with live_line() as show:
            show("reading the images")
            status = self.admin.set_validation(self.name, self.locate_if_given(self.data))
        text = "It has no validation set now."
        if count := status.validation_images:
            text = f"Uploaded {amount(count, 'image')}. For the scores: fedfit versions {self.name}"
        self.report(status, text)


class Download(FederationCommand, ModelRequest):
    groups = {"which model; by default the largest trained size within the limits": ModelRequest}

    out: Path = Field(description="Ending in .onnx or .safetensors")

    def run(self) -> None:
        from fedfit_export import Predictor

        out = self.admin.download(self.name, self.out, **self.given(ModelRequest))
        size = out.stat().st_size
        facts: dict[str, object] = {"out": out, "bytes": size}
        text = f"Wrote {out} ({format_bytes(size)})"
        if out.suffix.lower() == ".onnx":
            info = Predictor(out).info
            facts |= info.model_dump(include={"version", "parameters", "macs", "trained"})
            text += f": version {info.version}, {info.parameters:,} parameters"
            text += "" if info.trained else ", untrained"
        self.report(facts, text)


class _VersionCommand(FederationCommand):
    version: CliPositionalArg[NonNegativeInt] = Field(description="As `fedfit versions` lists it")


class Pin(_VersionCommand):
    def run(self) -> None:
        self.report(self.admin.pin(self.name, self.version), f"Pinned version {self.version}.")


class Unpin(Irreversible, _VersionCommand):
    def run(self) -> None:
        self.confirm(f"delete the weights of version {self.version}, unless it is recent")
        version = self.admin.unpin(self.name, self.version)
        fate = "It is recent, and stays for now" if version.kept else "Its weights are gone"
        self.report(version, f"Unpinned version {version.number}. {fate}.")


class Rollback(Irreversible, _VersionCommand):
    def run(self) -> None:
        self.confirm("drop the round under way, and what devices keep between rounds")
        new = self.admin.rollback(self.name, self.version)
        self.report(new, f"Published version {new.number}, with the weights of {new.rollback_of}.")


def _show_versions(versions: list[VersionStatus]) -> None:
    rungs = sorted(
        {one.rung for version in versions for one in version.accuracy if one.validation is not None}
    )

    def row(version: VersionStatus) -> tuple[object, ...]:
        scores = {one.rung: one.validation for one in version.accuracy}
        return (
            version.number,
            "pinned" if version.pinned else "kept" if version.kept else "",
            version.round,
            format_estimate(version.shared),
            format_estimate(version.personal),
            *(format_share(scores.get(rung)) for rung in rungs),
            "" if version.rollback_of is None else f"rollback to {version.rollback_of}",
        )

    headings = ("version", "weights", "round", "shared", "personal")
    by_rung = (f"rung {rung}" for rung in rungs)
    say_table((*headings, *by_rung, ""), map(row, versions), left=2, remark=True)
    say(
        "\n'shared' and 'personal' are before and after personalising, on devices' own images that"
        "\nthe model was not fitted to. In brackets is the 95% interval for so many images."
    )
    if rungs:
        say("The rungs are on the validation set.")
