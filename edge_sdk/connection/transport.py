"""The device's side of the protocol."""

from typing import Protocol

from edge_sdk.connection.http import HttpClient
from fedfit_core.messages.protocol import (
    CheckIn,
    Enrolment,
    EnrolmentRequest,
    ModelReport,
    NewRun,
    Progress,
    RunReply,
    TaskReply,
    TaskRequest,
)


class Transport(Protocol):
    """Each call may be repeated safely. They raise `RefusedError` or `UnreachableError`."""

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment: ...
    def start_run(self, token: str, run: NewRun) -> RunReply: ...
    def check_in(self, token: str, request: CheckIn) -> Progress: ...
    def await_version(self, token: str, after: int, seconds: float) -> Progress: ...
    def request_task(self, token: str, rung: int) -> TaskReply: ...
    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes: ...
    def upload_update(self, token: str, task_id: int, update: bytes) -> None: ...
    def download_model(self, token: str, rung: int, limit: int) -> bytes: ...
    def report_model(self, token: str, report: ModelReport) -> None: ...


class HttpTransport:
    def __init__(self, client: HttpClient) -> None:
        self._client = client

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment:
        return self._client.fetch(Enrolment, "POST", "v1/device/enrolment", join_token, request)

    def start_run(self, token: str, run: NewRun) -> RunReply:
        return self._client.fetch(RunReply, "POST", "v1/device/runs", token, run)

    def check_in(self, token: str, request: CheckIn) -> Progress:
        return self._client.fetch(Progress, "POST", "v1/device/check-in", token, request)

    def await_version(self, token: str, after: int, seconds: float) -> Progress:
        path = "v1/device/progress"
        return self._client.fetch(Progress, "GET", path, token, after=after, wait=seconds)

    def request_task(self, token: str, rung: int) -> TaskReply:
        return self._client.fetch(
            TaskReply, "POST", "v1/device/tasks", token, TaskRequest(rung=rung)
        )

    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes:
        return self._client.send("GET", f"v1/device/tasks/{task_id}/model", token, None, limit)

    def upload_update(self, token: str, task_id: int, update: bytes) -> None:
        self._client.send("PUT", f"v1/device/tasks/{task_id}/update", token, update)

    def download_model(self, token: str, rung: int, limit: int) -> bytes:
        return self._client.send("GET", "v1/device/model", token, None, limit, rung=rung)

    def report_model(self, token: str, report: ModelReport) -> None:
        self._client.send("POST", "v1/device/reports", token, report)
