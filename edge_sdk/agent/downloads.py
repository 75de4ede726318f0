"""Get tasks, models and backbones in as few requests as possible. A backbone is fetched once."""

from collections.abc import Callable
from typing import NamedTuple

from edge_sdk.connection.transport import Transport, Work
from edge_sdk.personal.plan import Served
from edge_sdk.state.folder import StateFolder
from fedfit_core.formats import wire
from fedfit_core.messages.federation import check_part, part_forms
from fedfit_core.messages.protocol import (
    BackboneFacts,
    Enrolment,
    ModelFacts,
    Progress,
    Task,
    TaskReply,
    TaskRequest,
)
from fedfit_core.methods.statistics import download_limit
from fedfit_core.support.errors import FormatError, Refusal, RefusedError
from fedfit_core.support.records import validating

# After this, what came with an upload's answer is asked for again. Its model is kept.
_FRESH_SECONDS = 1.0


class TaskDownload(NamedTuple):
    model: bytes
    backbones: list[bytes]
    fetched_bytes: int
    early_seconds: float
    """Spent on the model before the task was taken up."""
    waited_seconds: float
    """For the round to open, during the last upload, less those."""


class _Held(NamedTuple):
    request: TaskRequest
    work: Work
    came_at: float

    @property
    def identity(self) -> object:
        task, progress = self.work.reply.task, self.work.reply.progress
        return task and (task.id, task.rung, task.seed, progress.version, progress.rollback_id)


class Downloads:
    """A model for other classes than the device's is never handed on."""

    def __init__(
        self,
        enrolment: Enrolment,
        state: StateFolder,
        transport: Transport,
        clock: Callable[[], float],
    ) -> None:
        self._spec, self._token, self._state = enrolment.spec, enrolment.device_token, state
        self._transport, self._clock = transport, clock
        self._limit = download_limit(self._spec)
        self._early: _Held | None = None
        self._current: Work | None = None
        self._seconds_ahead = 0.0
        self.fetched_bytes = 0
        self.has_old_classes = False

    @property
    def early_progress(self) -> Progress | None:
        """If the last upload's answer came after its round had closed."""
        return self._early.work.reply.progress if self._early else None

    def has_classes_of(self, roster_id: str) -> bool:
        self.has_old_classes |= roster_id != self._spec.roster_id
        return not self.has_old_classes

    def task(self, request: TaskRequest, *, needs_model: bool) -> TaskReply:
        early = self._early
        if early and early.request == request and self._clock() - early.came_at < _FRESH_SECONDS:
            work = early.work
        else:
            has_model = early and early.work.model and early.request.rung == request.rung
            limit = self._limit if needs_model and not has_model else 0
            work = self._transport.request_task(self._token, request, limit)
            if early and early.identity == _Held(request, work, 0).identity and not work.model:
                work = early.work._replace(reply=work.reply)
        self._early, self._current = None, work
        return work.reply

    def forget_task(self) -> None:
        """Its lease has been given back."""
        self._early = self._current = None

    def upload(self, task_id: int, update: bytes, then: TaskRequest | None) -> float:
        """Returns the seconds of the call that went into the next round."""
        done = self._transport.upload_update(self._token, task_id, update, then, self._limit)
        self._early = _Held(then, done.next, self._clock()) if then and done.next else None
        self._seconds_ahead = done.extra_seconds
        return done.extra_seconds

    def for_task(self, task: Task) -> TaskDownload | None:
        """None if its round has closed."""
        work, self._current, before = self._current, None, self.fetched_bytes
        try:
            if work and work.model and work.reply.task and work.reply.task.id == task.id:
                model, early = work.model, work.download_seconds
            else:
                model, early = (
                    self._transport.download_task_model(self._token, task.id, self._limit),
                    0,
                )
            if (backbones := self._backbones_of(model)) is None:
                return None
        except RefusedError as error:
            if error.code not in (Refusal.ROUND_CLOSED, Refusal.NOT_FOUND):
                raise
            return None
        fetched = self.fetched_bytes - before
        return TaskDownload(model, backbones, fetched, early, self._seconds_ahead - early)

    def served(self, rung: int) -> Served | None:
        model = self._transport.download_model(self._token, rung, self._limit)
        backbones = self._backbones_of(model)
        return None if backbones is None else Served(model, *backbones[:1])

    def before_upgrade(self, rung: int) -> bytes:
        return self._transport.download_earlier_model(self._token, rung)

    def last_served(self, rung: int | None = None) -> Served | None:
        """From the state folder, if it is there and of that rung."""
        state, shared = self._state, self._state.saved.shared
        files = (
            {0: shared.teachers_file, shared.rung: shared.file, None: shared.file} if shared else {}
        )
        if not (model := state.read_blob(files.get(rung))):
            return None
        backbones = [state.read_backbone(name) for name in _facts_in(model).backbones[:1]]
        return Served(model, *backbones) if all(backbones) else None

    def _backbones_of(self, model: bytes) -> list[bytes] | None:
        self.fetched_bytes += len(model)
        if not self.has_classes_of((facts := _facts_in(model)).roster_id):
            return None
        if facts.rung + len(facts.backbones) > len(self._spec.ladder):
            raise FormatError("the downloaded model names more backbones than there are sizes")
        # The teacher's rungs name the full CNN.
        rungs = {name: rung for rung, name in enumerate(facts.backbones, facts.rung)}
        found = {
            name: self._state.read_backbone(name) or self._fetch_backbone(name, rung)
            for name, rung in rungs.items()
        }
        return [found[name] for name in facts.backbones]

    def fetch_teacher_part(self, stage: int) -> None:
        spec, state = self._spec, self._state
        names, limit = (
            spec.teacher.parts if spec.teacher else (),
            wire.size_of(part_forms(spec, stage)),
        )
        content = self._transport.download_backbone(self._token, names[stage], limit)
        self.fetched_bytes += len(content)
        check_part(spec, stage, wire.decode(content, limit)[0])
        with state.changing:
            kept = {name: file for name, file in state.saved.teacher.items() if name in names}
            state.commit(teacher=kept | {names[stage]: state.write_blob(content)})

    def _fetch_backbone(self, name: str, rung: int) -> bytes:
        content = self._transport.download_backbone(self._token, name, self._limit)
        self.fetched_bytes += len(content)
        payload, facts = wire.decode(content, self._limit)
        whole = BackboneFacts(hash=name, checksum=wire.tensor_hash(payload.arrays))
        if facts != whole.model_dump():
            raise FormatError(
                "the coordinator sent a damaged backbone, or another than its model names"
            )
        self._state.keep_backbone(rung, name, content)
        return content


def _facts_in(model: bytes) -> ModelFacts:
    with validating("the downloaded model", FormatError):
        return ModelFacts.model_validate(wire.facts_in(model))
