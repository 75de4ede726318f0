"""A simulated device: the SDK's participant, with a clock of its own. It may be an attacker."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate

import numpy as np
from pydantic import JsonValue

from edge_sdk import jobs
from edge_sdk.agent.enrolment import Membership
from edge_sdk.agent.participant import Options, Participant
from edge_sdk.connection.transport import Uploaded
from edge_sdk.local.model import LocalModel
from edge_sdk.state.folder import StateFolder
from edge_sdk.worker.link import Arguments, Link, Result
from fedfit.simulation.backends import Backend
from fedfit.simulation.checkpoints import Trip
from fedfit.simulation.experiment import Experiment
from fedfit.simulation.fleet import Member
from fedfit.simulation.scenario import Attack
from fedfit.simulation.speed import Metered, run_metered
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.coordinator import Coordinator
from fedfit_core.formats import wire
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import DeviceProfile, UpdateReport
from fedfit_core.support.errors import RefusedError, StateError

# Memory is not simulated: a worker's real peak belongs to all the devices that it has computed.
_PROFILE = DeviceProfile(
    cores=1,
    cores_bound_by="the simulator",
    memory_bytes=2**50,
    memory_bound_by="the simulator",
    available_memory_bytes=2**50,
    system="simulated",
    machine="simulated",
)
_CLAIMED_IMAGES = 10_000_000
_USUAL_SIZES = {"huge": 1e4, "noise": 10, "sign-flip": 4}


@dataclass(frozen=True)
class World:
    """What all devices of a run share."""

    experiment: Experiment
    coordinator: Coordinator
    join_token: str
    backend: Backend
    folder: Path
    rehearsals: dict[object, Metered] = field(default_factory=dict)


@dataclass
class Account:
    now: float = 0
    cpu_seconds: float = 0
    download_bytes: int = 0
    masked_bytes: int = 0


class SimulatedDevice:
    """Opened from its state folder for one round or one measurement, so idle ones cost nothing.

    `ending` replaces settings that matter only after the rounds, such as the personal head.
    """

    def __init__(
        self, world: World, member: Member, ending: Mapping[str, JsonValue] | None = None
    ) -> None:
        self._world, self._member, self.account = world, member, Account()
        self._transport = _SimulatedLine(world, member, self.account)
        # The run's own lock covers the folder, and a lock each would use up file handles.
        with closing(StateFolder(world.folder / str(member.number))) as self._state:
            self._enrolment = Membership(
                self._transport, self._state, world.join_token, member.name
            ).enrol()
        spec = self._enrolment.spec
        spec = spec.model_copy(update={"settings": {**spec.settings, **(ending or {})}})
        # No result may depend on real timing, so the teacher's latency is not limited.
        budget, engine = world.experiment.budget_of(member.tier), world.experiment.engine
        options = Options(budget, engine=engine, usual_latency_ms=None)
        self._local = LocalModel(self._state, options.budget, options.threads)
        self._participant = Participant(
            self._enrolment.model_copy(update={"spec": spec}),
            self._local,
            self._transport,
            _MeteredWorker(world, member, self.account),
            options,
            read_profile=lambda: _PROFILE,
            clock=lambda: self.account.now,
        )

    def work(self, now: float, *, drops_out: bool) -> Trip:
        """Take a task and train it. One that drops out fetches the model, and is not heard of."""
        experiment, account = self._world.experiment, self.account
        account.now = now
        images = self._participant.dataset.images = experiment.fleet.images_of(self._member)
        self._study()
        task = self._participant.request_task(experiment.federation.deadline_seconds).task
        if task is None or images is None:
            raise StateError(f"the coordinator had no task for {self._member.name}")
        if drops_out:
            self._transport.download_task_model(self._enrolment.device_token, task.id, 0)
        else:
            self._participant.train(task)
        pending = self._state.saved.pending
        upload_bytes = pending.report.upload_bytes if pending else 0
        upload_seconds = _seconds_for(upload_bytes, self._member.tier.upload_mbps)
        return Trip(
            device=self._member.number,
            ends_at=account.now + upload_seconds if pending else now + task.seconds_left,
            download_bytes=account.download_bytes,
            upload_bytes=upload_bytes,
            training_seconds=pending.report.training_seconds if pending else 0,
            cpu_seconds=account.cpu_seconds,
        )

    def check_in(self) -> None:
        """In place of the heartbeats of a device that waits for its group."""
        self._participant.check_in(None)

    def upload(self) -> bool:
        """Whether the update was in time."""
        if self._state.saved.pending is None:
            return False
        try:
            return (report := self._participant.upload()) is None or report.accepted
        except RefusedError:
            if not self._world.experiment.attack_by(self._member):
                raise
            return False

    def personal_model(self) -> bytes:
        """From the latest version. An earlier model never stands in for it."""
        participant, fleet = self._participant, self._world.experiment.fleet
        participant.dataset.images = fleet.images_of(self._member)
        backbones = self._state.saved.backbones
        self._study()
        participant.personalise()
        if self._study():
            participant.personalise()
        file = self._local.whole() or b""
        # Measuring must not spare the device a download in its next round.
        self._state.commit(model=None, shared=None, backbones=backbones)
        return file

    def _study(self) -> bool:
        """Whether that has given it anything new to personalise from."""
        teaching, before = self._participant.teaching, self._participant.teaching.stamp
        while teaching.next_chore():
            teaching.take_step()
        return teaching.stamp != before


def _seconds_for(size_bytes: int, mbps: float) -> float:
    return 8 * size_bytes / (mbps * 1e6)


class _SimulatedLine(DirectTransport):
    def __init__(self, world: World, member: Member, account: Account) -> None:
        super().__init__(world.coordinator)
        self._tier, self._account = member.tier, account
        self._attack = world.experiment.attack_by(member)

    def upload_update(self, token: str, task_id: int, update: bytes, *_: object) -> Uploaded:
        self._account.now += _seconds_for(len(update), self._tier.upload_mbps)
        return super().upload_update(
            token, task_id, _spoiled(self._attack, update) if self._attack else update
        )

    def answer_group(
        self, token: str, task_id: int, phase: Phase, answer: bytes, seconds: float
    ) -> GroupView:
        self._account.now += _seconds_for(len(answer), self._tier.upload_mbps)
        self._account.masked_bytes += len(answer)
        return super().answer_group(token, task_id, phase, answer, seconds)

    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes:
        return self._downloaded(super().download_task_model(token, task_id, limit))

    def download_model(self, token: str, rung: int, limit: int) -> bytes:
        return self._downloaded(super().download_model(token, rung, limit))

    def download_backbone(self, token: str, name: str, limit: int) -> bytes:
        return self._downloaded(super().download_backbone(token, name, limit))

    def _downloaded(self, model: bytes) -> bytes:
        self._account.now += _seconds_for(len(model), self._tier.download_mbps)
        self._account.download_bytes += len(model)
        return model


class _MeteredWorker:
    def __init__(self, world: World, member: Member, account: Account) -> None:
        self._world, self._speed, self._account = world, member.speed, account

    def run(
        self,
        job: Callable[Concatenate[Link, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        call: Any = job
        backend, speed, engine = self._world.backend, self._speed, self._world.experiment.engine
        if call is jobs.start_engine:
            metered = Metered(None, 0, 0)
        elif call is jobs.measure_training:
            # Devices measure themselves before the clock starts, and equal ones only once.
            rehearsals, key = self._world.rehearsals, (speed, args[1])
            metered = rehearsals[key] = rehearsals.get(key) or backend.run(
                run_metered, speed, engine, call, *args
            )
        else:
            metered = backend.run(run_metered, speed, engine, partial(call, **kwargs), *args)
            self._account.now += metered.simulated_seconds
            self._account.cpu_seconds += metered.cpu_seconds
        result: Result = metered.value
        return result

    def stop(self) -> None:
        """The backend's processes serve other devices too, so they stay."""


def _spoiled(attack: Attack, update: bytes) -> bytes:
    """It also claims as many images as it may."""
    payload, facts = wire.decode(update)
    rng, arrays = np.random.default_rng(zlib.crc32(update)), {}
    factor = attack.size or _USUAL_SIZES[attack.kind]
    factor *= -1 if attack.kind == "sign-flip" else 1
    for name, array in sorted(payload.arrays.items()):
        if attack.kind == "noise":
            array = array.std() * rng.standard_normal(array.shape, np.float32)
        arrays[name] = array * np.float32(factor)
    report = UpdateReport.model_validate(facts | {"images": _CLAIMED_IMAGES})
    return wire.encode(replace(payload, arrays=arrays), report)
