"""The client of secure aggregation: announce an update, and answer each phase once."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import replace

from edge_sdk import jobs
from edge_sdk.channels.noise import Stage
from edge_sdk.channels.plain import Channel, Post
from edge_sdk.channels.privacy_filter import PrivacyFilter
from edge_sdk.connection.transport import Transport
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Masking, PendingUpdate
from edge_sdk.status import RoundReport
from edge_sdk.worker.link import Worker
from fedfit_core.formats import wire
from fedfit_core.messages.entries import Fate, SealedEntry
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import Enrolment, Task, UpdateReport
from fedfit_core.privacy.mask_layout import LARGEST_THRESHOLD, MaskLayout
from fedfit_core.support.errors import FormatError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5.0


class MaskedChannel(Channel):
    def __init__(
        self,
        state: StateFolder,
        reports: PrivacyFilter,
        stage: Stage,
        enrolment: Enrolment,
        transport: Transport,
        worker: Worker,
        may_enter: Callable[[str], bool],
    ) -> None:
        super().__init__(state, reports, stage)
        self._spec, self._token = enrolment.spec, enrolment.device_token
        self._transport, self._worker, self._may_enter = transport, worker, may_enter
        self._sent_bytes = 0

    def with_own_seed(self, task: Task) -> Task:
        """A round that is run again must not give the same update, which would cancel exactly."""
        return task.model_copy(update={"seed": secrets.randbits(31)})

    def send(self, pending: PendingUpdate, post: Post) -> RoundReport | None:
        if (masking := pending.masking) is None:
            # A repeat has nothing to mask.
            return super().send(pending, post)
        if not masking.is_announced:
            post(False)
        task_id, masking = pending.task_id, self._save(masking, is_announced=True)
        view = self._transport.read_group(self._token, task_id, _POLL_SECONDS)
        while view.phase.needs_answer:
            try:
                masking, answer = self._answer(masking, view)
            except FormatError as error:
                logger.warning("an update is withheld: %s", error)
                return self._report(pending, counts=False)
            phase, self._sent_bytes = view.phase, self._sent_bytes + len(answer)
            view = self._transport.answer_group(self._token, task_id, phase, answer, _POLL_SECONDS)
        if view.phase == Phase.DROPPED:
            logger.warning("an update did not count: %s", view.detail[:200])
        elif view.phase != Phase.COUNTED:
            return None
        return self._report(pending, counts=view.phase == Phase.COUNTED)

    def _protect(
        self, update: bytes, entry: SealedEntry | None
    ) -> tuple[bytes, Callable[[PendingUpdate], PendingUpdate]]:
        """Only public keys go at first. If the group turns out small, more noise is added."""
        update = self.stage.apply(update, LARGEST_THRESHOLD - 1)
        secret, self._sent_bytes = secrets.token_bytes(32), 0
        report = self.reports.update_report(UpdateReport.model_validate(wire.facts_in(update)))
        keys = self._worker.run(jobs.public_keys, secret)

        def with_masking(pending: PendingUpdate) -> PendingUpdate:
            file, key = self._state.write_blob(update), entry.key if entry else None
            masking = Masking(update_file=file, secret=secret.hex(), entry=key)
            return pending.model_copy(update={"masking": masking})

        family = self._state.batches.book.entries[entry.key].family if entry else None
        announced = report.model_copy(update={"keys": keys, "entry": entry, "family": family})
        return wire.encode(wire.Payload(), announced), with_masking

    def _report(self, pending: PendingUpdate, *, counts: bool) -> RoundReport:
        sent_bytes = pending.report.upload_bytes + self._sent_bytes
        return replace(pending.report, accepted=counts, upload_bytes=sent_bytes)

    def _answer(self, masking: Masking, view: GroupView) -> tuple[Masking, bytes]:
        if view.plan is None:
            raise FormatError("its group has no plan")
        masks, update = MaskLayout(self._spec, view.plan), None
        asked: dict[str, object] = {"plan": masks.identity}
        if view.phase != Phase.SHARE:
            asked["sharers"] = view.sharers
        if view.phase == Phase.UNMASK:
            asked["survivors"] = view.survivors
        if any(getattr(masking, key) not in (None, (), value) for key, value in asked.items()):
            raise FormatError("the coordinator has changed its list of devices since it last asked")
        if view.phase == Phase.UPLOAD:
            if masking.entry and not self._may_enter(masking.entry):
                raise FormatError("its samples are in another sum, as of a copy of this device")
            if (update := self._state.read_blob(masking.update_file)) is None:
                raise FormatError("its file is gone")
            # Each other member knows its own noise.
            update = self.stage.apply(update, masks.threshold - 1)
        secret = bytes.fromhex(masking.secret)
        answer = self._worker.run(jobs.answer_group, self._spec, secret, view, update)
        if masking.entry and view.phase != Phase.SHARE:
            self._spend(masking.entry, has_revealed=view.phase == Phase.UNMASK)
        return self._save(masking, **asked), answer

    def _spend(self, key: str, *, has_revealed: bool) -> None:
        """Before the answer leaves, as the others can open the sum without this device."""
        entries = self._state.batches.book.entries
        if key not in entries or entries[key].fate not in (None, Fate.OPEN):
            raise FormatError("its samples may have been in another sum")
        news = {"fate": Fate.OPEN, "has_revealed": has_revealed or entries[key].has_revealed}
        self._state.batches.change(entries=entries | {key: entries[key].model_copy(update=news)})

    def _save(self, masking: Masking, **changes: object) -> Masking:
        changed, state = masking.model_copy(update=changes), self._state
        if changed != masking and (pending := state.saved.pending):
            state.commit(pending=pending.model_copy(update={"masking": changed}))
        return changed
