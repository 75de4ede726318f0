"""The steps of a device's life. Each does one thing and never waits; `Run` strings them."""

import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from edge_sdk import jobs
from edge_sdk.budget import Budget, serving_limits
from edge_sdk.connection.transport import Transport
from edge_sdk.data.examples import LocalSamples
from edge_sdk.engines import AUTO, usable_engines, why_unusable
from edge_sdk.learning.assignment import Engine
from edge_sdk.methods import device_half
from edge_sdk.personal.plan import DEFAULT_LEAN, PersonalResult
from edge_sdk.run.control import QUICK_ATTEMPTS, Control, Restart
from edge_sdk.run.discretion import Demands, Discretion
from edge_sdk.run.grouping import Grouping
from edge_sdk.run.library import Library
from edge_sdk.run.outbox import Outbox
from edge_sdk.run.personaliser import Personaliser
from edge_sdk.run.tasks import Tasks
from edge_sdk.sizing.sizer import Sizer
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept, PendingUpdate
from edge_sdk.status import Phase, RoundReport
from edge_sdk.worker.link import Worker
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import (
    CheckIn,
    DeviceProfile,
    Enrolment,
    ModelReport,
    Progress,
    Task,
    TaskReply,
    TaskRequest,
)
from fedfit_core.methods import method_named
from fedfit_core.methods.sums import sums_forms
from fedfit_core.support.errors import (
    Cause,
    FormatError,
    OutOfMemoryError,
    Refusal,
    RefusedError,
    UnreachableError,
)

logger = logging.getLogger(__name__)


class Participant:
    """An enrolled device. Its transport, worker, profile and clock can each be swapped."""

    def __init__(
        self,
        enrolment: Enrolment,
        state: StateFolder,
        transport: Transport,
        worker: Worker,
        control: Control,
        budget: Budget,
        threads: int,
        read_profile: Callable[[], DeviceProfile],
        clock: Callable[[], float] = time.perf_counter,
        lean: float = DEFAULT_LEAN,
        engine: str = AUTO,
        demands: Demands | None = None,
    ) -> None:
        self._spec, self._token = enrolment.spec, enrolment.device_token
        self._state, self._transport, self._worker = state, transport, worker
        self._control, self._read_profile, self._clock = control, read_profile, clock
        self._enrolment, self.privacy = enrolment, enrolment.spec.privacy
        self.macs_fraction = enrolment.spec.macs_fraction
        self.discretion = Discretion(enrolment, demands or Demands(), state.ledger)
        self._grouping = Grouping(enrolment, state, transport, worker, self.discretion)
        self._outbox = Outbox(self._spec, state, self.discretion, self._grouping)
        on_measuring = partial(control.report, Phase.MEASURING)
        self.sizer = Sizer(
            self._spec,
            budget,
            threads,
            state.measurements,
            worker,
            read_profile,
            clock,
            on_measuring,
            usable_engines(self._spec.method, engine),
        )
        self.why_unable = partial(why_unusable, self._spec.method, engine)
        self.library = library = Library(self._spec, state, worker, self.sizer, control)
        self.personaliser = Personaliser(
            self._spec,
            state,
            worker,
            control,
            self.sizer,
            library,
            serving_limits(budget),
            lean,
            threads,
        )
        self._threads = threads
        self.method, self._settings = (
            method_named(self._spec.method),
            device_half(self._spec).settings,
        )
        self._download_limit = wire.size_limit(self._spec.layout, self._spec.layout.widths)
        self.tasks = Tasks(transport, self._token, self._download_limit, clock)
        self._had_fair_chance = False
        self._lease_ends_at = self._unreported_seconds = 0.0

    def let_worker_go(self) -> None:
        self._worker.stop()

    def check_in(self, will_train: bool, reason: str | None = None) -> Progress:
        profile = self._read_profile()
        is_retracted = self._state.saved.kept.is_retracted
        request = CheckIn(
            profile=profile,
            will_train=will_train,
            reason=reason,
            budget=self.sizer.limits,
            withdraws_update=is_retracted,
        )
        if not will_train:
            self.tasks.forget()
        progress = self._transport.check_in(self._token, self.discretion.check_in(request))
        if is_retracted:
            self._state.commit(kept=Kept())
        return progress

    def require_same_classes(self, roster_id: object) -> None:
        if roster_id != self._spec.roster_id:
            raise Restart

    def await_version(self, after: int, seconds: float) -> Progress:
        return self._transport.await_version(self._token, after, seconds)

    def follow_rollback(self, progress: Progress) -> None:
        """What a method keeps on the device was learnt from withdrawn versions too, so it goes."""
        state = self._state
        latest = {
            "rollback_version": progress.rollback_version,
            "rollback_id": progress.rollback_id,
        }
        with state.changing:
            if latest != state.saved.model_dump(include=set(latest)):
                if model := state.saved.withdrawn_model:
                    logger.warning("an admin has gone back to an earlier version")
                state.commit(**latest, kept=Kept(), model=model, shared=None)

    def confirm_standing_update(self, checked_in: Progress) -> None:
        """A coordinator that was restored may lack it."""
        saved = self._state.saved
        is_lost = self.method.keeps_updates and saved.kept.digest != checked_in.standing_update
        if self.privacy.secure_aggregation:
            # Sending everything again would count twice whatever it still has.
            is_lost &= checked_in.standing_update is None
        if is_lost and saved.kept.digest and not saved.pending:
            self._state.commit(kept=Kept())

    def has_new_images(self) -> bool:
        """Since its last update that was accepted."""
        if self.privacy.epsilon:
            return not self._state.saved.kept.digest
        trained_on = (self._state.saved.kept.source or "").partition("/")[2]
        return (images := self.library.images) is not None and images.fingerprint != trained_on

    def request_task(self, image_count: int, deadline_seconds: float, **terms: bool) -> TaskReply:
        """`terms` are fields of the `TaskRequest`."""
        self.discretion.require_protection()
        rung = self.sizer.training_rung(self.discretion.sized_for(image_count), deadline_seconds)
        request = TaskRequest(rung=rung, **terms)
        reply = self.tasks.request(request, needs_model=not self.is_up_to_date(rung))
        self.follow_rollback(reply.progress)
        if reply.task and reply.task.rung != rung:
            raise FormatError(f"the coordinator gave a task at rung {reply.task.rung}, not {rung}")
        if reply.task:
            self._lease_ends_at = self._clock() + reply.task.seconds_left
            self._had_fair_chance = reply.task.seconds_left > deadline_seconds / 2
        return reply

    def train(self, task: Task, images: LocalSamples, waited: float) -> bool:
        """Leave an update on disk. False if the round closed first, or a smaller size must try."""
        size = self._spec.macs_fraction(self._spec.ladder[task.rung])
        self._control.report(Phase.TRAINING, f"round {task.round}, at {size:.0%} of the full model")
        began, kept = self._clock(), self._state.saved.kept
        if self.is_up_to_date(task.rung):
            self._outbox.put_repeat(task, len(images.labelled()), waited, self._source(task.rung))
            return True
        try:
            offer, early_seconds = self.tasks.model(task.id)
        except RefusedError as error:
            if error.code not in (Refusal.ROUND_CLOSED, Refusal.NOT_FOUND):
                raise
            return False
        self._checked(offer)
        smaller = self._download_for_sums(task)
        download_seconds = self._clock() - began + early_seconds
        if self.privacy.epsilon and self._state.ledger.has_release_for(self._enrolment):
            # New sums would be thrown away, and the last may have come too late for taking long.
            images = LocalSamples(images.labelled()[:1], images.hold_out[:0])
        try:
            limits = self.sizer.before_round(task.rung, self._lease_ends_at)
            request = jobs.RoundRequest(
                self._spec,
                task,
                offer,
                images,
                memory=self._state.read_blob(kept.memory),
                remainder=self._state.read_blob(kept.remainder),
                most_seconds=limits.seconds,
                most_bytes=limits.upload_bytes,
                smaller=smaller,
                threads=self._threads,
                engine=self.sizer.engine or Engine.ONNX,
            )
            trained = self._worker.run(jobs.train, request)
        except OutOfMemoryError:
            if self.sizer.can_train_smaller(task.rung):
                return False
            raise
        if smaller is not None and not trained.images:
            self._outbox.put_repeat(task, len(images.labelled()), waited, self._source(task.rung))
            return True
        report = RoundReport(
            round=task.round,
            accepted=False,
            rung=task.rung,
            widths=self._spec.ladder[task.rung],
            images=len(images.training.labelled()) if smaller is None else trained.images,
            steps=trained.effort.steps,
            loss=trained.effort.loss,
            waiting_seconds=max(0, waited + self._unreported_seconds - early_seconds),
            download_seconds=download_seconds,
            training_seconds=self._clock() - limits.starts_at,
            upload_seconds=0,
            download_bytes=sum(map(len, (offer, *(smaller or ())))),
            upload_bytes=len(trained.update),
            worker_peak_bytes=trained.peak_bytes,
            macs_fraction=self._spec.macs_fraction(self._spec.ladder[task.rung]),
        )
        to_spare = self._lease_ends_at - self._clock() if self._had_fair_chance else None
        self._outbox.put(task, trained, report, self._source(task.rung), to_spare)
        self.sizer.after_round(task.rung, trained, report.training_seconds)
        return True

    def is_up_to_date(self, rung: int) -> bool:
        """Whether the coordinator keeps an update that these images would only give again."""
        if self.privacy.epsilon:
            # Its images make one release. When another would be due must not show either.
            return not self.has_new_images()
        return self.method.keeps_updates and self._state.saved.kept.source == self._source(rung)

    def why_spent(self) -> str | None:
        """If the ledger allows this federation no release."""
        is_due = self.privacy.epsilon and self.has_new_images()
        return self._state.ledger.why_closed(self._enrolment) if is_due else None

    def upload(self, pending: PendingUpdate, **next_terms: bool) -> RoundReport | None:
        """The update stays on disk until the coordinator has answered for it.

        With `next_terms`, as for `request_task`, the answer may bring the next task.
        None if it waits in a group for secure aggregation, and this has to be called again.
        """
        self.discretion.require_protection()
        state, report = self._state, pending.report
        if not (pending.masking and pending.masking.is_announced):
            self._control.report(Phase.UPLOADING, f"round {report.round}")
        began = self._clock()
        masking, counts = pending.masking, True
        if (update := state.read_blob(pending.file)) is None:
            state.commit(pending=None)
            return report
        try:
            if not (masking and masking.is_announced):
                wants_more = next_terms and not (self.method.keeps_updates or masking)
                then = TaskRequest(rung=report.rung, **next_terms) if wants_more else None
                self._unreported_seconds = self.tasks.upload(pending.task_id, update, then)
                began += self._unreported_seconds
            if masking:
                if (outcome := self._grouping.follow(pending, masking)) is None:
                    return None
                counts, sent_bytes = outcome, report.upload_bytes + self._grouping.sent_bytes
                report = replace(report, upload_bytes=sent_bytes)
        except RefusedError as error:
            # A proxy's limit may be a passing one. If not, this update must not block all others.
            if error.cause == Cause.PROXY and pending.times_too_large < QUICK_ATTEMPTS:
                again = {"times_too_large": pending.times_too_large + 1}
                state.commit(pending=pending.model_copy(update=again))
                raise UnreachableError(str(error)) from error
            if error.code in (Refusal.UNAUTHORISED, Refusal.COPIED, Refusal.UPGRADE_REQUIRED):
                raise
            # A restored coordinator may lack the update that this one repeats.
            state.commit(pending=None, **({"kept": Kept()} if self._lost_by(error) else {}))
            if error.code in (Refusal.INVALID, Refusal.TOO_LARGE):
                raise
            logger.warning("an update came too late: %s", error)
        else:
            if not counts:
                state.commit(pending=None)
                return replace(report, upload_seconds=self._clock() - began)
            report = replace(report, accepted=True)
            rounds_trained = state.saved.rounds_trained + 1
            state.commit(pending=None, kept=pending.kept, rounds_trained=rounds_trained)
        # Losing a race for a spare place, or waiting out an outage, is not being too slow.
        seconds, spare = self._clock() - began, pending.seconds_to_spare
        if report.accepted or (spare is not None and seconds > spare):
            self.sizer.after_upload(report.rung, missed_deadline=not report.accepted)
        return replace(report, upload_seconds=seconds)

    def personalise(
        self,
        *,
        has_latest: bool = False,
        on_model: Callable[[Collection[str]], None] = lambda _: None,
    ) -> PersonalResult:
        """From the latest version. With `has_latest`, that is the one which was fetched last."""
        downloaded = 0

        def fetch(rung: int) -> bytes:
            nonlocal downloaded
            shared = self._state.saved.shared
            is_kept = has_latest and shared and shared.rung == rung
            if not (served := shared and is_kept and self._state.read_blob(shared.file)):
                downloaded += len(served := self._download_model(rung))
            return served

        result = self.personaliser.personalise(fetch)
        on_model(self.library.added_files)
        self._report(result, downloaded)
        return result

    def _report(self, result: PersonalResult, download_bytes: int) -> None:
        """Only admins miss a report that is lost, so nothing waits for one or fails with it."""
        report = ModelReport(
            version=result.served.version,
            rung=result.served.rung,
            version_in_use=result.info.version,
            download_bytes=download_bytes,
            hold_out_images=result.hold_out_images,
            accuracy_before=result.accuracy_before,
            accuracy_after=result.accuracy_after,
            accuracy_in_use=result.hold_out_accuracy,
            used=self.sizer.used,
        )
        if allowed := self.discretion.model_report(report):
            with suppress(RefusedError, UnreachableError):
                self._transport.report_model(self._token, allowed)

    def _lost_by(self, refusal: RefusedError) -> bool:
        return self.method.keeps_updates and refusal.code == Refusal.CONFLICT

    def _source(self, rung: int) -> str:
        images = self.library.images
        return f"{rung}/{images.fingerprint if images else ''}"

    def _download_for_sums(self, task: Task) -> list[bytes] | None:
        """The smaller rungs, or None if this is a round of steps."""
        if not self._settings.sends_sums(task.round, task.last_round):
            return None
        if self.privacy.epsilon:
            return []
        forms = sums_forms(self._spec, self._spec.ladder[task.rung])
        may_step = self.method.needs_engine and not self.privacy.secure_aggregation
        # Only steps were measured against the budget of a method that takes any.
        if may_step and wire.size_of(forms) > (self.sizer.limits.upload_bytes or math.inf):
            return None
        rungs = range(task.rung + 1, len(self._spec.ladder))
        return [self._download_model(rung) for rung in rungs]

    def _download_model(self, rung: int) -> bytes:
        return self._checked(
            self._transport.download_model(self._token, rung, self._download_limit)
        )

    def _checked(self, model: bytes) -> bytes:
        self.require_same_classes(wire.facts_in(model).get("roster_id", ""))
        return model
