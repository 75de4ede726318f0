from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from pydantic import Field
from pydantic_settings import CliPositionalArg

from fedfit.commands._admin import AdminCommand, format_rounds
from fedfit.terminal import format_bytes, note, say, say_facts, say_json, say_table
from fedfit_core.support.errors import UnreachableError
from fedfit_core.support.wording import amount

if TYPE_CHECKING:
    from fedfit_core.messages.admin import FederationStatus, FederationSummary


Shown = TypeVar("Shown", "FederationStatus", "list[FederationSummary]")

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


class Status(AdminCommand):
    name: CliPositionalArg[str | None] = Field(None, description="One federation, in detail")
    watch: bool = Field(False, description="Follow it until it finishes")

    def run(self) -> None:
        if name := self.name:
            self._present(lambda: self.admin.status(name), _show_one)
        else:
            self._present(self.admin.federations, _show_all)

    def _present(self, read: Callable[[], Shown], show: Callable[[Shown], None]) -> None:
        if not self.watch:
            self.report(read(), show)
            return
        for latest in _changes(read):
            if self.as_json:
                say_json(latest, indent=None)
            else:
                sys.stdout.write(_CLEAR_SCREEN if sys.stdout.isatty() else "\n")
                show(latest)
            sys.stdout.flush()
            if not isinstance(latest, list) and latest.finished:
                return


def _changes(read: Callable[[], Shown]) -> Iterator[Shown]:
    """Once it has had an answer, it outlasts a coordinator's restart."""
    last, is_away = read(), False
    yield last
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            latest = read()
        except UnreachableError as error:
            if not is_away:
                note(f"{error}. Still watching.")
            is_away = True
            continue
        if is_away or _gist(latest) != _gist(last):
            yield latest
        last, is_away = latest, False


def _gist(shown: Shown) -> object:
    """Without the stragglers' seconds, which change at every look."""
    if isinstance(shown, list):
        return shown
    return shown.model_dump(exclude={"round": {"stragglers"}})


def _show_all(federations: list[FederationSummary]) -> None:
    if not federations:
        say("No federations yet. Create one: fedfit create NAME --classes a,b,c")
        return
    rows = (
        (one.name, one.method, one.state, format_rounds(one), one.devices) for one in federations
    )
    say_table(("federation", "method", "state", "rounds", "devices"), rows, left=3)


def _show_one(status: FederationStatus) -> None:
    from fedfit_export.inputs import modality_for

    modality = modality_for(status.image_shape, status.resize, status.signal)
    facts = {
        "federation": status.name,
        "method": status.method,
        "classes": ", ".join(status.classes),
        **modality.facts(),
        "protection": status.privacy.describe(),
        "rounds": format_rounds(status),
        "version": status.version,
        "now": status.waiting_for,
        "devices": status.devices,
        "updates": status.updates,
    }
    if status.epsilon_spent is not None:
        facts["epsilon spent"] = (
            f"{status.epsilon_spent:g}, by {amount(status.devices_that_spent, 'device')}"
        )
    if status.upgrade:
        facts["upgrade"] = status.upgrade
    if status.caution:
        facts["warning"] = status.caution
    if status.round and status.round.stragglers:
        slow = (f"{one.device} ({one.seconds:.0f} s)" for one in status.round.stragglers)
        facts["still training"] = ", ".join(slow)
    if status.taught:
        facts["taught"] = ", ".join(f"{one.images:,} of {one.name}" for one in status.taught)
    if status.loss is not None:
        facts["training loss"] = f"{status.loss:.3f}"
    if status.rounds_completed:
        moved = format_bytes(status.traffic.uploaded_bytes + status.traffic.downloaded_bytes)
        facts["traffic"] = (
            f"{moved}; dense FedAvg would be {format_bytes(status.traffic.dense_bytes)}"
        )
    say_facts(facts)
    say()
    _show_ladder(status, with_pixels=not modality.cuts_windows)


def _show_ladder(status: FederationStatus, *, with_pixels: bool) -> None:
    rows = (
        (
            index,
            "teacher" if rung.is_teacher else f"{rung.macs_fraction:.0%}",
            rung.pixels if with_pixels else "",
            f"{rung.parameters:,}",
            f"{rung.macs:,}",
            rung.devices,
            rung.rounds_trained,
        )
        for index, rung in enumerate(status.ladder)
    )
    pixels = "pixels" if with_pixels else ""
    headings = ("rung", "size", pixels, "parameters", "MACs", "devices", "rounds trained")
    say_table(headings, rows, left=2)
