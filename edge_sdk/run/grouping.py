"""The device's side of secure aggregation: announce an update, and answer each phase once."""

import logging
import secrets

from edge_sdk import jobs
from edge_sdk.connection.transport import Transport
from edge_sdk.run.discretion import Discretion
from edge_sdk.state.blobs import PAYLOAD_SUFFIX
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Masking, PendingUpdate
from edge_sdk.worker.link import Worker
from fedfit_core.formats import wire
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import Enrolment, UpdateReport
from fedfit_core.privacy.shells import Shells
from fedfit_core.support.errors import FormatError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5.0


class Grouping:
    def __init__(
        self,
        enrolment: Enrolment,
        state: StateFolder,
        transport: Transport,
        worker: Worker,
        discretion: Discretion,
    ) -> None:
        self._spec, self._token, self._state = enrolment.spec, enrolment.device_token, state
        self._transport, self._worker, self._discretion = transport, worker, discretion
        self.sent_bytes = 0

    def announcement(self, update: bytes) -> tuple[bytes, bytes]:
        """What is uploaded in the update's place, and the secret behind its keys."""
        secret, self.sent_bytes = secrets.token_bytes(32), 0
        report = self._discretion.update_report(UpdateReport.model_validate(wire.facts_in(update)))
        keys = self._worker.run(jobs.public_keys, secret)
        return wire.encode(wire.Payload(), report.model_copy(update={"keys": keys})), secret

    def masking(self, update: bytes, secret: bytes) -> Masking:
        """Only while the state is changing, as it writes a file for the next commit."""
        return Masking(
            update_file=self._state.write_blob(update, PAYLOAD_SUFFIX), secret=secret.hex()
        )

    def follow(self, pending: PendingUpdate, masking: Masking) -> bool | None:
        """Whether the update has counted. None if that is still open after a short wait."""
        task_id, masking = pending.task_id, self._save(masking, is_announced=True)
        view = self._transport.read_group(self._token, task_id, _POLL_SECONDS)
        while view.phase.needs_answer:
            try:
                masking, answer = self._answer(masking, view)
            except FormatError as error:
                logger.warning("an update is withheld: %s", error)
                return False
            phase, self.sent_bytes = view.phase, self.sent_bytes + len(answer)
            view = self._transport.answer_group(self._token, task_id, phase, answer, _POLL_SECONDS)
        if view.phase == Phase.DROPPED:
            logger.warning("an update did not count: %s", view.detail[:200])
        return {Phase.COUNTED: True, Phase.DROPPED: False}.get(view.phase)

    def _answer(self, masking: Masking, view: GroupView) -> tuple[Masking, bytes]:
        if view.plan is None:
            raise FormatError("its group has no plan")
        shells, update = Shells(self._spec, view.plan), None
        asked: dict[str, object] = {"plan": shells.identity}
        if view.phase != Phase.SHARE:
            asked["sharers"] = view.sharers
        if view.phase == Phase.UNMASK:
            asked["survivors"] = view.survivors
        if any(getattr(masking, key) not in (None, (), value) for key, value in asked.items()):
            raise FormatError("the coordinator has changed its list of devices since it last asked")
        if view.phase == Phase.UPLOAD:
            if (update := self._state.read_blob(masking.update_file)) is None:
                raise FormatError("its file is gone")
            update = self._discretion.released(update, shells.threshold)
        secret = bytes.fromhex(masking.secret)
        answer = self._worker.run(jobs.answer_group, self._spec, secret, view, update)
        return self._save(masking, **asked), answer

    def _save(self, masking: Masking, **changes: object) -> Masking:
        changed, state = masking.model_copy(update=changes), self._state
        if changed != masking and (pending := state.saved.pending):
            state.commit(pending=pending.model_copy(update={"masking": changed}))
        return changed
