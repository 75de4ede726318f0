"""Get tasks and their models in as few requests as possible."""

from collections.abc import Callable
from typing import NamedTuple

from edge_sdk.connection.transport import Transport, Work
from fedfit_core.messages.protocol import Progress, TaskReply, TaskRequest

# After this, what came with an upload's answer is asked for again. Its model is kept.
_FRESH_SECONDS = 1.0


class _Held(NamedTuple):
    request: TaskRequest
    work: Work
    came_at: float

    @property
    def identity(self) -> object:
        task, progress = self.work.reply.task, self.work.reply.progress
        return task and (task.id, task.rung, task.seed, progress.version, progress.rollback_id)


class Tasks:
    def __init__(
        self, transport: Transport, token: str, model_limit: int, clock: Callable[[], float]
    ) -> None:
        self._transport, self._token = transport, token
        self._model_limit, self._clock = model_limit, clock
        self._early: _Held | None = None
        self._current: Work | None = None

    @property
    def early_progress(self) -> Progress | None:
        """If the last upload's answer came after its round had closed."""
        return self._early.work.reply.progress if self._early else None

    def request(self, request: TaskRequest, *, needs_model: bool) -> TaskReply:
        early = self._early
        if early and early.request == request and self._clock() - early.came_at < _FRESH_SECONDS:
            work = early.work
        else:
            has_model = early and early.work.model and early.request.rung == request.rung
            limit = self._model_limit if needs_model and not has_model else 0
            work = self._transport.request_task(self._token, request, limit)
            if early and early.identity == _Held(request, work, 0).identity and not work.model:
                work = early.work._replace(reply=work.reply)
        self._early, self._current = None, work
        return work.reply

    def model(self, task_id: int) -> tuple[bytes, float]:
        """With the seconds that were spent on it before this call."""
        work, self._current = self._current, None
        if work and work.model and work.reply.task and work.reply.task.id == task_id:
            return work.model, work.download_seconds
        return self._transport.download_task_model(self._token, task_id, self._model_limit), 0

    def upload(self, task_id: int, update: bytes, then: TaskRequest | None) -> float:
        """Returns the seconds of the call that went into the next round."""
        done = self._transport.upload_update(self._token, task_id, update, then, self._model_limit)
        self._early = _Held(then, done.next, self._clock()) if then and done.next else None
        return done.extra_seconds

    def forget(self) -> None:
        """The lease has been given back."""
        self._early = self._current = None
