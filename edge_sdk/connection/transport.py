"""The device's side of the protocol."""

from typing import Protocol

from edge_sdk.connection.http import HttpClient
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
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


class Transport(Protocol):
    """Each call may be repeated safely. They raise `RefusedError` or `UnreachableError`."""

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment: ...
    def start_run(self, token: str, run: NewRun) -> RunReply: ...
    def read_spec(self, token: str) -> FederationSpec: ...
    def check_in(self, token: str, request: CheckIn) -> Progress: ...
    def await_version(self, token: str, after: int, seconds: float) -> Progress: ...
    def request_task(self, token: str, request: TaskRequest) -> TaskReply: ...
    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes: ...
    def upload_update(self, token: str, task_id: int, update: bytes) -> None: ...
    def download_model(self, token: str, rung: int, limit: int) -> bytes: ...
    def report_model(self, token: str, report: ModelReport) -> None: ...


class HttpTransport:
    def __init__(self, client: HttpClient) -> None:
        self._client, self._gets_receipts = client, False
        # It is the heartbeat, and one that hangs would hold up the next.
        client.hurry(_CHECK_IN)

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment:
        return self._client.fetch(Enrolment, "POST", "v1/device/enrolment", join_token, request)

    def start_run(self, token: str, run: NewRun) -> RunReply:
        reply = self._client.fetch(RunReply, "POST", "v1/device/runs", token, run)
        self._gets_receipts = reply.gives_receipts
        return reply

    def read_spec(self, token: str) -> FederationSpec:
        return self._client.fetch(FederationSpec, "GET", "v1/device/federation", token)

    def check_in(self, token: str, request: CheckIn) -> Progress:
        return self._client.fetch(Progress, "POST", _CHECK_IN, token, request)

    def await_version(self, token: str, after: int, seconds: float) -> Progress:
        path = "v1/device/progress"
        return self._client.fetch(Progress, "GET", path, token, after=after, wait=seconds)

    def request_task(self, token: str, request: TaskRequest) -> TaskReply:
        return self._client.fetch(TaskReply, "POST", "v1/device/tasks", token, request)

    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes:
        return self._download(f"v1/device/tasks/{task_id}/model", token, limit)

    def upload_update(self, token: str, task_id: int, update: bytes) -> None:
        path = f"v1/device/tasks/{task_id}/update"
        answer = self._client.send("PUT", path, token, update, receipt="true")
        if answer or self._gets_receipts:
            with self._client.believing(answer):
                if Receipt.model_validate_json(answer).digest != wire.digest_of(update):
                    raise FormatError("the receipt is for another update")

    def download_model(self, token: str, rung: int, limit: int) -> bytes:
        return self._download("v1/device/model", token, limit, rung=rung)

    def report_model(self, token: str, report: ModelReport) -> None:
        self._client.send("POST", "v1/device/reports", token, report)

    def _download(self, path: str, token: str, limit: int, **query: int) -> bytes:
        content = self._client.send("GET", path, token, None, limit, **query)
        with self._client.believing(content):
            wire.read(content, limit)
        return content
