"""Drive one experiment's rounds in order of simulated time."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import numpy as np
from pydantic import JsonValue

from fedfit.simulation.backends import Backend
from fedfit.simulation.checkpoints import RunFolder
from fedfit.simulation.device import SimulatedDevice, World
from fedfit.simulation.experiment import Experiment
from fedfit.simulation.fleet import Member
from fedfit.simulation.history import CurvePoint, History, Trip, Usage
from fedfit.simulation.measuring import score_device
from fedfit.simulation.results import DeviceScore, RunResult, summarise
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_core.errors import BudgetError, InputError, WorkerError
from fedfit_core.methods import method_named

Result = TypeVar("Result")

_CURVE_DEVICES = 20

# Saving takes up to this share of the time, so a quick run is saved after every round.
_SAVING_SHARE = 0.02


@contextmanager
def open_simulation(
    experiment: Experiment, backend: Backend, out: Path, *, fresh: bool = False
) -> Iterator["Simulation"]:
    """Resumes from `out` if it holds a checkpoint of the very same experiment."""
    name = f"{experiment.federation.method}-{experiment.fingerprint()}"
    with closing(RunFolder(out / name)) as folder:
        if fresh:
            folder.forget()
        history = folder.restore()
        with closing(Database(str(folder.database))) as database:
            yield Simulation(experiment, backend, folder, database, history)


class Simulation:
    def __init__(
        self,
        experiment: Experiment,
        backend: Backend,
        folder: RunFolder,
        database: Database,
        history: History | None,
    ) -> None:
        self._experiment, self._fleet, self._folder = experiment, experiment.fleet, folder
        self._scenario, self._spec = self._fleet.scenario, experiment.federation.to_spec()
        self.history = history or History(join_token="")
        coordinator = Coordinator(database, lambda: self.history.now)
        if history is None:
            self.history.join_token = coordinator.administration.create(
                experiment.federation, experiment.start
            )
        self._world = World(
            experiment, coordinator, self.history.join_token, backend, folder.devices
        )

    def rounds(self) -> Iterator[History]:
        """Run the rounds that are left, and pause after each."""
        history, last, next_save = self.history, self._scenario.rounds, 0.0
        points = self._scenario.curve_points
        while (done := history.rounds_completed) < last:
            while history.rounds_completed == done:
                self._call_up_devices()
            if (done + 1) * points // last > done * points // last:
                self._extend_curve()
            if (began := time.monotonic()) >= next_save or done + 1 == last:
                self._folder.save(history)
                next_save = began + (time.monotonic() - began) / _SAVING_SHARE
            yield history

    def measure(self, ending: Mapping[str, JsonValue] | None = None) -> RunResult:
        """Latecomers join now. `ending` tries other personalising settings on the same rounds."""
        fleet, method = self._fleet, method_named(self._spec.method)
        has_generic_model = method.shares_model and method.shares_statistics
        scores = self._scores(fleet.devices + fleet.latecomers, ending)
        generic = self._scores(fleet.onlookers if has_generic_model else [], ending)
        settings = {**self._spec.settings, **(ending or {})}
        return summarise(self._experiment, settings, self.history, scores, generic)

    def _call_up_devices(self) -> None:
        history, devices = self.history, self._fleet.devices
        rng = np.random.default_rng([self._scenario.seed, 1, history.calls])
        history.calls += 1
        chosen = [devices[index] for index in rng.permutation(len(devices))]
        chosen = chosen[: self._scenario.devices_per_round]
        dropouts = {member for member in chosen if rng.random() < member.tier.dropout}
        start = history.now

        def work(member: Member) -> tuple[Trip, SimulatedDevice]:
            device = SimulatedDevice(self._world, member)
            return device.work(start, drops_out=member in dropouts), device

        # The longest jobs first, so that the cores finish together.
        chosen.sort(key=lambda member: -member.tier.macs_fraction * len(member.share.training))
        self._deliver(self._for_each(chosen, work), start + self._scenario.deadline_seconds)

    def _deliver(self, trips: list[tuple[Trip, SimulatedDevice]], deadline: float) -> None:
        """Upload in order of arrival. The coordinator decides when the round is over."""
        history, closed = self.history, False
        for trip, device in sorted(trips, key=lambda pair: (pair[0].arrives_at, pair[0].device)):
            if not closed and history.now < deadline < trip.arrives_at:
                history.now = deadline
                closed = self._close_round()
            if not closed and trip.arrives_at < math.inf:
                history.now = trip.arrives_at
            usage = history.usage.setdefault(self._fleet.devices[trip.device].tier.name, Usage())
            usage.add(trip, accepted=device.upload())
            closed = closed or self._close_round()

    def _close_round(self) -> bool:
        closing_ = self._world.coordinator.closing
        due = closing_.due_rounds()
        for round_ in due:
            closing_.publish(round_)
            self.history.rounds_completed = round_.number
        return bool(due)

    def _extend_curve(self) -> None:
        history, devices = self.history, self._fleet.devices
        spread = np.linspace(0, len(devices) - 1, min(len(devices), _CURVE_DEVICES), dtype=int)
        scores, usage = self._scores([devices[index] for index in spread], None), history.total()
        point = CurvePoint(
            round=history.rounds_completed,
            simulated_seconds=history.now,
            bytes=usage.download_bytes + usage.upload_bytes,
            personal_accuracy=fmean(score.accuracy for score in scores),
        )
        history.curve.append(point)

    def _scores(
        self, members: Sequence[Member], ending: Mapping[str, JsonValue] | None
    ) -> list[DeviceScore]:
        layout = self._spec.layout
        return self._for_each(members, lambda one: score_device(self._world, layout, one, ending))

    def _for_each(
        self, members: Iterable[Member], step: Callable[[Member], Result]
    ) -> list[Result]:
        def named(member: Member) -> Result:
            try:
                return step(member)
            except BudgetError as error:
                index = self._scenario.tiers.index(member.tier)
                raise InputError(f"tiers.{index}.{error.field}: {error}") from error
            except WorkerError as error:
                raise WorkerError(f"{self._experiment.name}, {member.name}: {error}") from error

        # One more than the backend computes, so that files are written meanwhile.
        with ThreadPoolExecutor(self._world.backend.slots + 1) as threads:
            try:
                return list(threads.map(named, members))
            except (KeyboardInterrupt, SystemExit):
                self._world.backend.interrupt()
                raise
