"""Put a run together from its parts, and begin it again when it has to step aside."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from edge_sdk.budget import Budget
from edge_sdk.connection.transport import Transport
from edge_sdk.data.given import DataLike, GivenData
from edge_sdk.data.location import Location, Table, absolute
from edge_sdk.resources.profile import read_profile
from edge_sdk.run.control import QUICK_ATTEMPTS, Control, Restart, with_retries
from edge_sdk.run.discretion import Demands
from edge_sdk.run.endurance import Record, endure
from edge_sdk.run.enrolment import Membership, with_way_back
from edge_sdk.run.labelling import Labelling
from edge_sdk.run.library import Listing
from edge_sdk.run.loop import Run
from edge_sdk.run.participant import Participant
from edge_sdk.run.thread import RunThread
from edge_sdk.state.class_changes import own_label
from edge_sdk.state.folder import StateFolder
from edge_sdk.status import Phase, RoundReport, TrainingResult
from edge_sdk.worker.process import ChildWorker
from fedfit_core.messages.protocol import Enrolment
from fedfit_core.support.errors import FedfitError, Refusal, RefusedError, UnreachableError
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import ChannelOrder

logger = logging.getLogger(__name__)


@dataclass
class Session:
    """Its methods run on whichever thread holds the `RunThread`."""

    state: StateFolder
    transport: Transport
    membership: Membership
    control: Control
    thread: RunThread
    budget: Budget
    threads: int
    lean: float
    engine: str
    demands: Demands
    channel_order: ChannelOrder
    coordinator: str
    labelling: Labelling
    on_round: Callable[[RoundReport], None]
    on_model: Callable[[Collection[str]], None]
    """Takes the added files that the model was made from."""
    _last_noticed: tuple[str | None, str] | None = None

    def enrol(self, attempts: int | None = QUICK_ATTEMPTS) -> Enrolment:
        self.control.report(Phase.JOINING, self.coordinator)
        return with_retries(self.membership.enrol, self.control, attempts)

    def take_part(self, data: DataLike | None, rounds: int | None, follows: bool) -> TrainingResult:
        state, control, attempts = self.state, self.control, None if follows else QUICK_ATTEMPTS
        fresh, record = Record(), Record(token=True, training=state.saved.rounds_trained > 0)
        given = (
            None if data is None else GivenData(data, state.given_images, control.report_loading)
        )

        @cache
        def label_of(label: str | int) -> int:
            return own_label(state, self.labelling.known_class(label))

        def prepare() -> Location | None:
            spec, fresh.token = self.enrol(attempts).spec, True
            modality = modality_of(spec.blueprint.image, self.channel_order)
            # An iterator cannot be read again.
            with control.restartable(False):
                path = given.path(modality, label_of) if given else None
            if path or rounds != 0:
                self._remember(path)
            return path

        def attempt() -> TrainingResult:
            path, tries = prepare(), None if rounds != 0 else attempts
            enrolment = with_retries(self.membership.start_run, control, tries)
            left = rounds and max(0, rounds - record.rounds)
            try:
                return self._run(enrolment, path, left, follows, record)
            except RefusedError as error:
                # A copy has taken this device's place, and a new run gives it another.
                raise (Restart if error.code == Refusal.COPIED else with_way_back(error)) from None

        result = None
        while result is None:
            with suppress(Restart), control.restartable(), self._watching_files(follows):
                if follows:
                    # Whatever has worked before, this call's token and data may be mistakes.
                    endure(prepare, control, fresh)
                result = endure(attempt, control, record) if follows else attempt()
            self.thread.run_errands()
        return result

    def rebuild(self, *, forgetting: bool = False) -> None:
        """From the last download. It asks the coordinator only for one that it lacks."""
        state, saved = self.state, self.state.saved
        path = self._last_data()
        if path and not Path(path).exists():
            logger.warning("%s has gone, so the model is rebuilt without it", path)
            path = None
        with self._participant(saved.enrolment or self.enrol()) as participant:
            participant.library.load(path, skip_strays=True)
            if served := saved.shared and state.read_blob(saved.shared.file):
                participant.personaliser.personalise(lambda _: served)
                self.on_model(participant.library.added_files)
            if state.saved.kept.is_retracted:
                with suppress(FedfitError):
                    participant.check_in(False, "it has no labelled images")
        if (served and not self.labelling.has_seen_a_change) or (forgetting and not saved.model):
            return
        try:
            self._rebuild_from_latest(path)
        except UnreachableError as error:
            if not (served or forgetting):
                raise
            logger.warning("the model will be rebuilt from the latest version later: %s", error)

    def _rebuild_from_latest(self, path: Location | None) -> None:
        while True:
            enrolment = with_retries(self.membership.start_run, self.control, QUICK_ATTEMPTS)
            with suppress(Restart), self._participant(enrolment) as participant:
                participant.library.load(path, skip_strays=True)
                personalise = partial(participant.personalise, on_model=self.on_model)
                with_retries(personalise, self.control, QUICK_ATTEMPTS)
                return

    def _run(
        self,
        enrolment: Enrolment,
        path: Location | None,
        rounds: int | None,
        follows: bool,
        record: Record,
    ) -> TrainingResult:
        with self._participant(enrolment) as participant:
            return Run(
                participant,
                self.state,
                self.control,
                data=path,
                rounds=rounds,
                follows=follows,
                on_round=self.on_round,
                on_model=self.on_model,
                on_rest=self.thread.set_resting,
                record=record,
            ).run()

    @contextmanager
    def _participant(self, enrolment: Enrolment) -> Iterator[Participant]:
        state, control = self.state, self.control
        worker = ChildWorker(
            self.threads, state.worker_log, control.supervise, control.report_detail
        )
        try:
            yield Participant(
                enrolment,
                state,
                self.transport,
                worker,
                control,
                self.budget,
                self.threads,
                partial(read_profile, state.path),
                lean=self.lean,
                engine=self.engine,
                demands=self.demands,
            )
        finally:
            worker.stop()

    def _last_data(self) -> Location | None:
        saved = self.state.saved
        return absolute(Table(saved.data_path, **saved.data_hints)) if saved.data_path else None

    def _remember(self, path: Location | None) -> None:
        state, text = self.state, path and str(path)
        hints = path.hints if isinstance(path, Table) else {}
        if (text, hints) != (state.saved.data_path, state.saved.data_hints):
            state.commit(data_path=text, data_hints=hints)
        if path != state.given_images:
            with suppress(OSError):
                state.given_images.unlink()

    @contextmanager
    def _watching_files(self, follows: bool) -> Iterator[None]:
        before = self.control.on_trouble
        if follows:
            self.control.on_trouble = self._rebuild_if_files_changed
        try:
            yield
        finally:
            self.control.on_trouble = before

    def _rebuild_if_files_changed(self) -> None:
        """So that the model follows them while the coordinator is away, too."""
        saved = self.state.saved
        if not (saved.enrolment and saved.model):
            return
        path = self._last_data()
        with suppress(FedfitError):
            stamp = Listing.of(path, self.state, saved.enrolment.spec, skip_strays=True).stamp
            # Once for each change, or a rebuild that fails would be tried without a pause.
            change = (saved.model.made_from, stamp)
            if stamp != saved.model.made_from and change != self._last_noticed:
                self._last_noticed = change
                self.thread.interject(self.rebuild)
