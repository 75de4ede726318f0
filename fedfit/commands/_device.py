"""For every command that opens a device: the flags that set it up, and its status line."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, TypeAdapter, create_model
from pydantic_settings import CliPositionalArg

from edge_sdk import Budget
from fedfit.commands._command import Authority, Command, PlainHttp
from fedfit.terminal import format_bar, is_interactive, note
from fedfit_core.options import MacsShare

if TYPE_CHECKING:
    from edge_sdk import Device, Status

EngineChoice = Literal["auto", "onnx", "torch", "torch-gpu"]
JoinToken = Annotated[
    str | None,
    Field(
        default_factory=lambda: os.environ.get("FEDFIT_JOIN_TOKEN"),
        description="The join token, with which a new device enrols (FEDFIT_JOIN_TOKEN)",
    ),
]
# Every round ends in a short wait, which is no news.
_NOTABLE_WAIT_SECONDS = 10.0


def _budget_flags() -> Any:
    """A model with the fields of `Budget`, in which a limit's flag starts with --max."""
    # Only a schema has the strings below a dataclass's fields.
    adapter = TypeAdapter(list[Budget], config=ConfigDict(use_attribute_docstrings=True))
    described = adapter.json_schema()["$defs"]["Budget"]["properties"]
    flags: dict[str, Any] = {}
    for key, kind in get_type_hints(Budget).items():
        flags[key] = (
            MacsShare | None if key == "macs_fraction" else kind,
            Field(
                described[key]["default"],
                alias=key if key in ("threads", "int8") else f"max_{key}",
                gt=None if kind is bool else 0,
                description=described[key]["description"].removesuffix("."),
            ),
        )
    return create_model("BudgetFlags", **flags)


BudgetFlags: type[BaseModel] = _budget_flags()


class DeviceFlags(Command):
    """Each is the argument of `Device` of that name."""

    ca_file: Authority = None
    plain_http: PlainHttp = False
    state_dir: Path | None = Field(
        None, alias="state", description="For its own files; by default in the user's data folder"
    )
    name: str | None = Field(None, description="How it appears to admins; by default made up")
    share_host_name: bool | None = Field(
        None, alias="host_name", description="Use the host name, and not a made-up one"
    )
    lean: float = Field(0.5, description="How far to favour its own classes, from 0 to 1")
    teacher: bool = Field(True, description="Fetch and run the federation's teacher")
    engine: EngineChoice = Field("auto", description="What trains; auto measures")
    max_epsilon: PositiveFloat | None = Field(None, description="Refuse a federation with more")
    require_secure_aggregation: bool = Field(False, description="Refuse to send unmasked updates")
    max_celsius: PositiveFloat | None = Field(
        None, description="Training waits from this heat; by default 78 on a Pi, else 95"
    )
    min_battery_percent: int = Field(
        30, ge=0, le=100, description="Training waits below this, while unplugged"
    )


class DeviceCommand(DeviceFlags, BudgetFlags):  # type: ignore[misc, valid-type]
    groups = {"device": DeviceFlags, "budget": BudgetFlags}

    url: CliPositionalArg[str] = Field(description="The coordinator")
    token: JoinToken

    def open_device(self, **callbacks: Any) -> Device:
        from edge_sdk import Device

        budget = Budget(**self.given(BudgetFlags))
        return Device(
            self.url, token=self.token, budget=budget, **self.given(DeviceFlags), **callbacks
        )


class StatusLine:
    """Call it with each new status. `show` is a `live_line`'s.

    A terminal gets all of them, and a log only the start and long waits.
    """

    def __init__(self, show: Callable[[str], None]) -> None:
        from edge_sdk import Phase

        self._show, self._line = show, ""
        self._timer: threading.Timer | None = None
        self._waits = (Phase.WAITING, Phase.PAUSED)
        self._unseen = {
            Phase.JOINING,
            Phase.LOADING,
            Phase.MEASURING,
            Phase.TRAINING,
            Phase.PERSONALISING,
        }

    def __call__(self, status: Status) -> None:
        line = self._line = f"{status.phase}: {status.detail}"
        if is_interactive():
            self._show(line if status.progress is None else f"{line} {format_bar(status.progress)}")
        elif status.phase not in self._waits:
            if status.phase in self._unseen:
                self._unseen.remove(status.phase)
                note(line)
            if self._timer:
                self._timer.cancel()
            self._timer = None
        elif not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(_NOTABLE_WAIT_SECONDS, lambda: note(self._line))
            self._timer.daemon = True
            self._timer.start()
