"""One run of a device: take part in rounds, wait between them, and keep the model fresh."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from functools import partial
from typing import TypeVar

from edge_sdk.data.examples import Examples
from edge_sdk.data.location import Location
from edge_sdk.data.sources import MostlyUnreadableError
from edge_sdk.personal.plan import PersonalResult
from edge_sdk.run.control import (
    LONGEST_HINT_SECONDS,
    QUICK_ATTEMPTS,
    Control,
    HeldTooLong,
    with_retries,
)
from edge_sdk.run.endurance import Record
from edge_sdk.run.participant import Participant
from edge_sdk.run.presence import Presence
from edge_sdk.state.folder import StateFolder
from edge_sdk.status import Phase, RoundReport, TrainingResult
from fedfit_core.messages.protocol import RESTING_REASON, Progress, Task
from fedfit_core.support.errors import BudgetError, DataError, PrivacyError

Result = TypeVar("Result")

_ABOUT_LOGS = "CSV recordings count only in a federation with --input motion"

logger = logging.getLogger(__name__)

_POLL_SECONDS = 10.0
_IDLE_POLL_SECONDS = 2.0
_RESTING_POLL_SECONDS = (10.0, 25.0)

# How long a finished device waits for a round that lacks devices, before it settles.
_LINGER_SECONDS = 15.0

# Between rounds, personalising may take up to this share of the time.
_PERSONALISING_SHARE = 0.1
# While there is no training to do, listing the files may take this share. So may personalising,
# if the device is held.
_IDLE_SHARE = 0.0015


class Run:
    """A run that `follows` is one in the background: it waits for images instead of failing,
    and without an engine it still keeps up with new versions."""

    def __init__(
        self,
        participant: Participant,
        state: StateFolder,
        control: Control,
        *,
        data: Location | None,
        rounds: int | None,
        follows: bool,
        on_round: Callable[[RoundReport], None],
        on_model: Callable[[Collection[str]], None],
        on_rest: Callable[[TrainingResult | None], None],
        record: Record,
    ) -> None:
        """`on_rest` gets the result when the federation finishes, and None when it goes on."""
        self._on_rest, self._record = on_rest, record
        self._participant, self._state, self._control = participant, state, control
        self._library, self._personaliser = participant.library, participant.personaliser
        self._data, self._rounds, self._follows = data, rounds, follows
        self._outlives_federation = follows and rounds is None
        self._on_round, self._on_model = on_round, on_model
        self._can_train = participant.sizer.engine is not None
        self._presence = Presence(participant.check_in, control)
        self._next_look = self._listed_at = self._worked_at = 0.0
        self._accepted, self._is_spent = 0, False
        self._last_task: Task | None = None
        self._idle_since = time.perf_counter()
        self._personalised_from: tuple[int, str | None, int] | None = None
        self._personalised_at = self._personalising_seconds = 0.0
        self._latest: Progress
        self._personal: PersonalResult

    @property
    def _progress(self) -> Progress:
        return self._latest

    @_progress.setter
    def _progress(self, progress: Progress) -> None:
        self._participant.require_same_classes(progress.roster_id)
        self._latest = progress

    def run(self) -> TrainingResult:
        self._load_images()
        if self._state.saved.kept.is_retracted:
            # Before a lack of images can end the run.
            self._check_in(self._lack())
        takes_part = self._decide_to_take_part()
        with self._presence:
            reason = self._lack() if self._examples() is None else None
            self._check_in(reason if takes_part else "it only fetches a model")
            if takes_part or not self._participant.privacy.is_on:
                self._upload()
            self._personalise()
            while True:
                result = self._take_part() if takes_part else self._result()
                if not self._outlives_federation:
                    return result
                self._rest_until_extended(result)

    def _take_part(self) -> TrainingResult:
        while not self._is_done():
            self._on_rest(None)
            with suppress(HeldTooLong):
                self._take_turn()
        self._leave(RESTING_REASON if self._outlives_federation else "its run has ended")
        return self._result()

    def _rest_until_extended(self, result: TrainingResult) -> None:
        detail = "the federation has finished; this device goes on if it is extended"
        while self._progress.finished:
            self._leave(RESTING_REASON)
            self._control.report(Phase.IDLE, detail)
            self._on_rest(result)
            self._rest(Phase.IDLE, detail)
            if not self._control.paused:
                self._keep_up(least_gap=_RESTING_POLL_SECONDS[0])

    def _result(self) -> TrainingResult:
        self._await_last_round()
        self._personalise()
        images = self._library.images
        return TrainingResult(
            rounds_trained=self._record.rounds,
            federation_finished=self._progress.finished,
            model=self._personal.info,
            hold_out_accuracy=self._personal.hold_out_accuracy,
            hold_out_images=saved.images if (saved := self._state.saved.model) else 0,
            images=len(images) if images else 0,
            skipped=images.skipped if images else (),
            engine=self._participant.sizer.engine,
            privacy=(privacy := self._participant.privacy),
            epsilon_spent=self._state.ledger.epsilon_spent if privacy.epsilon else None,
            caution=self._progress.caution,
            macs_fraction=self._participant.macs_fraction(self._personal.info.widths),
        )

    def _decide_to_take_part(self) -> bool:
        images = self._library.images
        if self._data and not images and not self._follows:
            raise DataError(f"there are no images in {self._data}. {_ABOUT_LOGS}")
        if self._rounds == 0:
            return False
        self._participant.discretion.require_protection()
        if reason := self._participant.why_spent():
            if self._rounds:
                raise PrivacyError(reason)
            logger.warning("only fetching models: %s", reason)
            self._is_spent, self._can_train = True, False
            return self._follows
        if self._follows:
            if not self._can_train:
                logger.warning("following new versions only: %s", self._participant.why_unable())
            return True
        if self._library.examples is None:
            lack = (
                "no image has a label (put each in its class's folder)" if images else "no images"
            )
            if self._rounds:
                raise DataError(f"cannot train: {lack}; 0 rounds would only fetch a model")
            logger.warning("only fetching a model: %s", lack)
            return False
        if not self._can_train:
            raise self._participant.why_unable()
        return True

    def _examples(self) -> Examples | None:
        return self._library.examples if self._can_train else None

    def _lack(self) -> str:
        if self._is_spent:
            return "its images have spent their epsilon"
        return "it has no labelled images" if self._can_train else "its method needs torch"

    def _is_done(self) -> bool:
        if (pending := self._state.saved.pending) and pending.masking:
            return False
        return self._progress.finished or self._accepted >= (self._rounds or float("inf"))

    def _load_images(self) -> None:
        self._control.has_new_images, self._listed_at = False, time.monotonic()
        try:
            # A stray folder is a mistake at first. Later it must not stop all the other images.
            skip_strays = self._follows and (self._record.data or self._record.training)
            self._library.load(self._data, skip_strays=skip_strays)
        except MostlyUnreadableError as error:
            # In a watched folder, the first photos may still be on their way.
            if not self._follows:
                raise
            logger.warning("not training for now: %s", error)
        self._record.data = True

    def _take_turn(self) -> None:
        participant = self._participant
        if reason := self._control.reason_to_wait():
            self._sit_out(reason)
            return
        if self._state.saved.pending:
            self._stay_in_group()
            return
        has_worked = self._worked_at > self._listed_at
        self._keep_up(least_gap=0 if has_worked else _IDLE_POLL_SECONDS / 2)
        images, examples = self._library.images, self._examples()
        if images is None or examples is None:
            self._leave(self._lack())
            lack = "labelled images to train on" if self._can_train else "a new version"
            self._wait(f"for {lack}", _IDLE_POLL_SECONDS)
            return
        may_rest = not (self._rounds or participant.has_new_images())
        if self._has_nothing_new() or (may_rest and self._progress.resting):
            self._leave(
                "its images have not changed" if self._has_nothing_new() else RESTING_REASON
            )
            detail = self._progress.waiting_for if self._progress.resting else "for new images"
            self._rest(Phase.WAITING, detail)
            return
        self._presence.assume(expected=True)
        deadline = self._progress.deadline_seconds
        request = partial(participant.request_task, len(examples), deadline)
        reply = self._retrying(partial(request, may_rest=may_rest))
        self._progress, self._record.budget = reply.progress, True
        if task := reply.task:
            self._last_task, self._worked_at = task, time.monotonic()
            waited = time.perf_counter() - self._idle_since
            if self._retrying(lambda: participant.train(task, images, waited)):
                self._upload(goes_on=task.round != task.last_round)
                if progress := participant.tasks.early_progress:
                    self._progress = progress
                elif self._record.last_round == task.round and not self._is_done():
                    # Asking for work is pointless before then, and a fleet would do it at once.
                    self._wait(f"for round {task.round} to close", _IDLE_POLL_SECONDS)
        elif reply.retry_after:
            # It keeps its place in the queue, but no round holds one for it meanwhile.
            self._presence.assume(expected=False)
            self._control.report(Phase.WAITING, f"for its turn; {self._progress.waiting_for}")
            self._control.sleep(min(reply.retry_after, LONGEST_HINT_SECONDS))
        elif not self._progress.is_idle:
            self._wait(self._progress.waiting_for, _POLL_SECONDS)

    def _stay_in_group(self) -> None:
        """An update under secure aggregation waits for others, which can take days."""
        self._check_in(None)
        self._keep_up(least_gap=_IDLE_POLL_SECONDS)
        self._control.report(Phase.WAITING, self._progress.waiting_for)
        self._upload()

    def _has_nothing_new(self) -> bool:
        """Only a run with no end rests. One that counts rounds repeats its update instead."""
        has_end = self._progress.last_round or self._rounds
        if has_end or not (task := self._last_task) or not self._accepted:
            return False
        return self._participant.is_up_to_date(task.rung)

    def _sit_out(self, reason: str) -> None:
        """A device that may not train still follows the federation, unless the app paused it."""
        self._control.report(Phase.PAUSED, reason)
        self._leave(reason)
        self._control.sleep(0.25)
        if time.monotonic() >= self._next_look:
            held_for, longest = time.perf_counter() - self._idle_since, _RESTING_POLL_SECONDS[0]
            self._next_look = time.monotonic() + min(longest, _IDLE_POLL_SECONDS + held_for / 4)
            self._progress = self._retrying(lambda: self._participant.await_version(-1, 0))
            if not self._control.paused:
                self._keep_up(_RESTING_POLL_SECONDS[0], _IDLE_SHARE)
            if held_for > longest:
                self._participant.let_worker_go()

    def _rest(self, phase: Phase, detail: str) -> None:
        """Until the files are worth listing again, the app adds an image, or there is news."""
        self._participant.let_worker_go()
        shortest, longest = _RESTING_POLL_SECONDS
        seconds = min(longest, max(shortest, self._library.listing_seconds / _IDLE_SHARE))
        before = self._progress.version
        with nullcontext() if self._control.paused else self._control.idling():
            self._wait(detail, seconds, phase)
        if self._progress.version < before:
            # It was restored, so a repeat finds out at once whether it has the last update.
            self._last_task = None

    def _keep_up(self, least_gap: float, personalising_share: float = _PERSONALISING_SHARE) -> None:
        participant, now = self._participant, time.monotonic()
        gap = least_gap and max(least_gap, self._library.listing_seconds / _IDLE_SHARE)
        if self._control.has_new_images or now >= self._listed_at + gap:
            self._load_images()
        if self._state.saved.kept.is_retracted:
            self._check_in(self._lack())
        participant.follow_rollback(self._progress)
        is_due = now >= self._personalised_at + self._personalising_seconds / personalising_share
        if is_due or self._personaliser.lacks_valid_model():
            self._personalise()

    def _upload(self, *, goes_on: bool = False) -> None:
        if pending := self._state.saved.pending:
            goes_on &= self._accepted + 1 != self._rounds and not self._control.reason_to_wait()
            terms = {"may_rest": not self._rounds} if goes_on else {}
            state, upload = self._state, self._participant.upload
            report = self._retrying(lambda: upload(state.saved.pending or pending, **terms))
            if report is None:
                return
            self._idle_since = time.perf_counter()
            if report.accepted:
                self._accepted += 1
                self._record.rounds, self._record.training = self._record.rounds + 1, True
                self._record.last_round = report.round
                logger.info("trained round %d at rung %d", report.round, report.rung)
            self._on_round(report)

    def _personalise(self) -> None:
        self._participant.follow_rollback(self._progress)
        images = self._library.images
        source = (self._progress.version, self._library.stamp, len(images or ()))
        owes = self._personaliser.owes_fine_tuning and not self._control.reason_to_wait()
        if source == self._personalised_from and not (
            owes or self._personaliser.lacks_valid_model()
        ):
            return
        try:
            self._retrying(self._personalise_once)
        except BudgetError:
            # Training needs more than serving, so its error names the budget that really works.
            if self._rounds != 0 and (examples := self._examples()):
                with suppress(HeldTooLong):
                    deadline = self._progress.deadline_seconds
                    self._participant.sizer.training_rung(len(examples), deadline)
            raise
        self._personalised_from = source

    def _personalise_once(self) -> None:
        began = time.monotonic()
        has_latest = (self._personalised_from or (None,))[0] == self._progress.version
        self._personal = self._participant.personalise(
            has_latest=has_latest, on_model=self._on_model
        )
        # While the model is untrained, the next version is worth having at once.
        if self._personal.info.trained:
            self._personalised_at, self._personalising_seconds = began, time.monotonic() - began

    def _await_last_round(self) -> None:
        """So that the final model includes this device's last update."""
        give_up_at = time.monotonic() + _LINGER_SECONDS
        while self._progress.rounds_completed < self._record.last_round:
            if not self._progress.closing_soon and time.monotonic() > give_up_at:
                logger.warning("not waiting any longer: %s", self._progress.waiting_for)
                return
            self._wait(self._progress.waiting_for, _IDLE_POLL_SECONDS)

    def _wait(self, reason: str, seconds: float, phase: Phase = Phase.WAITING) -> None:
        self._control.report(phase, reason)
        version = self._progress.version
        self._progress = self._retrying(lambda: self._participant.await_version(version, seconds))

    def _check_in(self, reason: str | None) -> None:
        self._progress = self._retrying(lambda: self._presence.announce(reason))
        self._participant.confirm_standing_update(self._progress)

    def _leave(self, reason: str) -> None:
        if not self._presence.has_told(reason):
            self._check_in(reason)

    def _retrying(self, step: Callable[[], Result]) -> Result:
        # A run that only fetches has somebody waiting for it, and nothing to lose.
        is_fetching = self._rounds == 0 and not self._follows
        return with_retries(step, self._control, QUICK_ATTEMPTS if is_fetching else None)
