"""The JSON messages between a device and the coordinator."""

from typing import Annotated

from pydantic import Field

from fedfit_core.federation import FederationSpec, Label
from fedfit_core.model import MAX_MAGNITUDE
from fedfit_core.records import OpenRecord

PROTOCOLS = (1,)
"""The protocol versions that this release speaks."""

LONGEST_WAIT_SECONDS = 30.0

GRACE_SECONDS = 30.0
"""How long after its last contact a device is still counted on. Without this, the fastest
device would close every round alone."""


Key = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{32,128}$")]


class Battery(OpenRecord):
    percent: float
    plugged_in: bool | None


class DeviceProfile(OpenRecord):
    """What a device can use. A reading is None where there is no sensor for it."""

    cores: int = Field(ge=1)
    cores_bound_by: Label
    memory_bytes: int = Field(ge=0)
    memory_bound_by: Label
    available_memory_bytes: int = Field(ge=0)
    system: Label
    machine: Label
    board: Label | None = None
    cpu: Label | None = None
    cpu_features: tuple[Label, ...] = Field(default=(), max_length=64)
    battery: Battery | None = None
    temperature_celsius: float | None = None
    throttling: tuple[Label, ...] | None = Field(default=None, max_length=16)
    free_disk_bytes: int | None = None


class EnrolmentRequest(OpenRecord):
    protocols: tuple[int, ...] = Field(max_length=64)
    key: Key = Field(description="The device's own secret. With it, enrolling again is harmless")
    name: Label
    federation_id: str | None = Field(
        default=None, max_length=64, description="Refuse a join token of any other federation"
    )


class Enrolment(OpenRecord):
    protocol: int
    device_token: str
    federation_id: str
    spec: FederationSpec


class NewRun(OpenRecord):
    number: int = Field(ge=1, le=2**53)
    key: Key
    previous: Key | None


class RunReply(OpenRecord):
    enrolment: Enrolment | None = Field(
        description="Only for a copy, which must use it from now on"
    )


class CheckIn(OpenRecord):
    profile: DeviceProfile
    will_train: bool = Field(
        description="True makes rounds wait briefly for this device; false gives its lease back"
    )


class Progress(OpenRecord):
    """Where a federation stands."""

    version: int
    rounds_completed: int
    finished: bool
    deadline_seconds: float
    waiting_for: str
    closing_soon: bool = Field(description="The round needs only work that is already under way")


class TaskRequest(OpenRecord):
    rung: int = Field(ge=0)


class Task(OpenRecord):
    """A lease on one round's work. The deadline is relative, as a device's clock may be wrong."""

    id: int
    round: int
    last_round: int | None
    rung: int
    seed: int
    seconds_left: float


class TaskReply(OpenRecord):
    task: Task | None
    progress: Progress
    retry_after: float | None = Field(
        default=None, description="Seconds before it is worth asking again, in a long queue"
    )


class ModelFacts(OpenRecord):
    """Travels inside a downloaded model."""

    version: int
    trained: bool


class UpdateReport(OpenRecord):
    """Travels inside an update."""

    samples: int = Field(ge=1, le=10_000_000)
    steps: int = Field(ge=0, le=10**9)
    loss: float = Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)
    seconds: float = Field(ge=0)
    base_version: int = Field(default=0, description="That of the model which it was trained from")
