"""A device's line to a coordinator in the same process."""

from edge_sdk.connection.transport import Uploaded, Work
from fedfit_coordinator.coordinator import Coordinator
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
    RunReply,
    TaskRequest,
)


class DirectTransport:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._device = coordinator, coordinator.registry.device_for

    def enrol(self, join_token: str, request: EnrolmentRequest) -> Enrolment:
        token = self._coordinator.access.recognise(join_token, ("join",))
        return self._coordinator.registry.enrol(token.id, request)

    def start_run(self, token: str, run: NewRun) -> RunReply:
        return self._coordinator.registry.start_run(self._device(token), run)

    def read_spec(self, token: str) -> FederationSpec:
        return self._coordinator.registry.spec_for(self._device(token))

    def check_in(self, token: str, request: CheckIn) -> Progress:
        return self._coordinator.leasing.check_in(self._device(token), request)

    def sync_batches(self, token: str, request: BatchSync) -> BatchList:
        return self._coordinator.batch_lists.sync(self._device(token), request)

    def sync_entries(self, token: str, request: EntrySync) -> EntryList:
        return self._coordinator.batch_lists.sync_entries(self._device(token), request)

    def await_version(self, token: str, after: int, seconds: float) -> Progress:
        """Never waits: the caller moves the clock."""
        return self._coordinator.leasing.progress(self._device(token).federation_id)

    def request_task(self, token: str, request: TaskRequest, model_limit: int = 0) -> Work:
        return Work(self._coordinator.leasing.request_task(self._device(token), request))

    def download_task_model(self, token: str, task_id: int, limit: int) -> bytes:
        return self._coordinator.downloads.for_task(self._device(token), task_id)

    def download_backbone(self, token: str, hash: str, limit: int) -> bytes:
        return self._coordinator.downloads.backbone(self._device(token), hash)

    def upload_update(self, token: str, task_id: int, update: bytes, *_: object) -> Uploaded:
        self._coordinator.uploads.accept(self._device(token), task_id, update)
        return Uploaded()

    def read_group(self, token: str, task_id: int, seconds: float) -> GroupView:
        return self._coordinator.groups.view(self._device(token), task_id)[0]

    def answer_group(
        self, token: str, task_id: int, phase: Phase, answer: bytes, seconds: float
    ) -> GroupView:
        self._coordinator.groups.answer(self._device(token), task_id, phase, answer)
        return self.read_group(token, task_id, seconds)

    def download_model(self, token: str, rung: int, limit: int) -> bytes:
        return self._coordinator.downloads.for_serving(self._device(token), rung).content

    def download_earlier_model(self, token: str, rung: int) -> bytes:
        return self._coordinator.downloads.before_upgrade(self._device(token), rung).content

    def report_model(self, token: str, report: ModelReport) -> None:
        self._coordinator.registry.accept_report(self._device(token), report)
