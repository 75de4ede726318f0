"""The device's side of the protocol."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from edge_sdk.connection.http import Answer, BrokenLinkError, HttpClient
from edge_sdk.connection.transfers import Transfers
from fedfit_core.formats import wire
from fedfit_core.messages.batches import BatchList, BatchSync
from fedfit_core.messages.entries import EntryList, EntrySync
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import (
    CheckIn,
    Enrolment,
    EnrolmentRequest,
    ModelReport,
    NewRun,
    Progress,
    Receipt,
    RunReply,
    TaskReply,
    TaskRequest,
)
from fedfit_core.support.errors import FormatError

_CHECK_IN = "v1/device/check-in"
# Short, as the update counts as unsent until the answer comes.
_NEXT_ROUND_SECONDS = 1.0
_HEAD_BYTES, _VIEW_BYTES = 2**16, 2**22


class Work(NamedTuple):
    reply: TaskReply
    model: bytes | None = None
    """The task's, if it came with the answer."""
    download_seconds: float = 0


class Uploaded(NamedTuple):
    next: Work | None = None
    extra_seconds: float = 0
    """Spent on the next round, and not on the upload."""


class Transport(Protocol):
    """Each call may be repeated safely. They raise `RefusedError` or `UnreachableError`."""

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment: ...
    def start_run(self, token: str, run: NewRun) -> RunReply: ...
    def read_spec(self, token: str) -> FederationSpec: ...
    def check_in(self, token: str, request: CheckIn) -> Progress: ...
    def sync_batches(self, token: str, request: BatchSync) -> BatchList: ...
    def sync_entries(self, token: str, request: EntrySync) -> EntryList: ...
    def await_version(self, token: str, after: int, seconds: float) -> Progress: ...
    def request_task(self, token: str, request: TaskRequest, model_limit: int = 0) -> Work:
        """With a `model_limit`, in bytes, the task's model may come along."""

    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes: ...
    def download_backbone(self, token: str, hash: str, limit: int) -> bytes: ...
    def download_earlier_model(self, token: str, rung: int) -> bytes: ...
    def upload_update(
        self,
        token: str,
        task_id: int,
        update: bytes,
        then: TaskRequest | None = None,
        model_limit: int = 0,
        /,
    ) -> Uploaded:
        """`then` is asked too, if the next round opens within a moment."""

    def read_group(self, token: str, task_id: int, seconds: float) -> GroupView: ...
    def answer_group(
        self, token: str, task_id: int, phase: Phase, answer: bytes, seconds: float
    ) -> GroupView: ...
    def download_model(self, token: str, rung: int, limit: int) -> bytes: ...
    def report_model(self, token: str, report: ModelReport) -> None: ...


class HttpTransport:
    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._transfers = Transfers(client, "v1/device/pieces")
        # It is the heartbeat, and one that hangs would hold up the next.
        client.hurry(_CHECK_IN)

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment:
        return self._client.fetch(Enrolment, "POST", "v1/device/enrolment", join_token, request)

    def start_run(self, token: str, run: NewRun) -> RunReply:
        return self._client.fetch(RunReply, "POST", "v1/device/runs", token, run)

    def read_spec(self, token: str) -> FederationSpec:
        return self._client.fetch(FederationSpec, "GET", "v1/device/federation", token)

    def check_in(self, token: str, request: CheckIn) -> Progress:
        return self._client.fetch(Progress, "POST", _CHECK_IN, token, request)

    def sync_batches(self, token: str, request: BatchSync) -> BatchList:
        return self._client.fetch(BatchList, "POST", "v1/device/batches", token, request)

    def sync_entries(self, token: str, request: EntrySync) -> EntryList:
        return self._client.fetch(EntryList, "POST", "v1/device/entries", token, request)

    def await_version(self, token: str, after: int, seconds: float) -> Progress:
        path = "v1/device/progress"
        return self._client.fetch(Progress, "GET", path, token, after=after, wait=seconds)

    def request_task(self, token: str, request: TaskRequest, model_limit: int = 0) -> Work:
        query = {"with_model": "true"} if model_limit else {}
        post = partial(self._client.exchange, "POST", "v1/device/tasks", token, request)
        head, rest, is_whole = _split(lambda: post(_HEAD_BYTES + model_limit, **query))
        with self._client.believing(head):
            return self._work(TaskReply.model_validate_json(head), rest, is_whole)

    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes:
        return self._download(_model_path(task_id), token, limit)

    def download_backbone(self, token: str, hash: str, limit: int) -> bytes:
        return self._download(f"v1/device/backbones/{hash}", token, limit)

    def download_earlier_model(self, token: str, rung: int) -> bytes:
        return self._transfers.download("v1/device/earlier-model", token, wire.MAX_BYTES, rung=rung)

    def upload_update(
        self,
        token: str,
        task_id: int,
        update: bytes,
        then: TaskRequest | None = None,
        model_limit: int = 0,
    ) -> Uploaded:
        query: dict[str, Any] = {}
        if then:
            query |= then.model_dump(mode="json", exclude={"rung"})
            query |= {"next_rung": then.rung, "wait": _NEXT_ROUND_SECONDS}
        put = partial(self._transfers.upload, "PUT", f"v1/device/tasks/{task_id}/update", token)
        head, rest, is_whole = _split(lambda: put(update, _HEAD_BYTES + model_limit, **query))
        with self._client.believing(head):
            if (receipt := Receipt.model_validate_json(head)).digest != wire.digest_of(update):
                raise FormatError("the receipt is for another update")
        work = self._work(receipt.next, rest, is_whole) if receipt.next else None
        return Uploaded(work, receipt.waited_seconds + rest.seconds)

    def read_group(self, token: str, task_id: int, seconds: float) -> GroupView:
        path = f"v1/device/tasks/{task_id}/group"
        return self._client.fetch(GroupView, "GET", path, token, wait=seconds)

    def answer_group(
        self, token: str, task_id: int, phase: Phase, answer: bytes, seconds: float
    ) -> GroupView:
        path = f"v1/device/tasks/{task_id}/group/{phase}"
        view = self._transfers.upload("PUT", path, token, answer, _VIEW_BYTES, wait=seconds).content
        with self._client.believing(view):
            return GroupView.model_validate_json(view)

    def download_model(self, token: str, rung: int, limit: int) -> bytes:
        return self._download("v1/device/model", token, limit, rung=rung)

    def report_model(self, token: str, report: ModelReport) -> None:
        self._client.exchange("POST", "v1/device/reports", token, report)

    def _download(self, path: str, token: str, limit: int, **query: int) -> bytes:
        content = self._transfers.download(path, token, limit, **query)
        with self._client.believing(content):
            wire.check_whole(content)
        return content

    def _work(self, reply: TaskReply, rest: Answer, is_whole: bool) -> Work:
        """A model that was cut short is finished through its own route."""
        if reply.task and rest.content:
            with suppress(FormatError):
                if is_whole:
                    wire.check_whole(rest.content)
                    return Work(reply, rest.content, rest.seconds)
            self._transfers.hold(_model_path(reply.task.id), rest.content)
        return Work(reply, None, rest.seconds)


def _model_path(task_id: int) -> str:
    return f"v1/device/tasks/{task_id}/model"


def _split(exchange: Callable[[], Answer]) -> tuple[bytes, Answer, bool]:
    """An answer's first line, what follows it, and whether all of that came."""
    try:
        answer, is_whole = exchange(), True
    except BrokenLinkError as error:
        if not (error.partial and b"\n" in error.partial.content):
            raise
        answer, is_whole = error.partial, False
    head, _, rest = answer.content.partition(b"\n")
    return head, answer._replace(content=rest), is_whole
