"""The commands that list, score, keep and fetch versions."""

from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import FederationCommand, Irreversible, Limit
from fedfit.commands._data import DATA, TableHints
from fedfit.terminal import format_bytes, format_estimate, format_share, live_line, say, say_table
from fedfit_core.messages.admin import VersionStatus
from fedfit_core.options import ModelRequest
from fedfit_core.support.wording import amount
from fedfit_export import Predictor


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
