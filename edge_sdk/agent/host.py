"""What the loop needs of the machine, and of the device that it runs for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edge_sdk.agent.enrolment import Membership
from edge_sdk.agent.inbox import Clock
from edge_sdk.agent.participant import Options, Participant
from edge_sdk.agent.supervisor import Supervisor
from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport, Transport
from edge_sdk.local.labels import Labels
from edge_sdk.local.model import LocalModel
from edge_sdk.resources import read_profile
from edge_sdk.worker.link import Worker
from edge_sdk.worker.process import ChildWorker
from fedfit_core.messages.protocol import DeviceProfile, Enrolment


class Host:
    """The real clock, network and processes. A test puts others in their place."""

    clock = Clock()

    def transport(self, client: HttpClient) -> Transport:
        return HttpTransport(client)

    def worker(self, threads: int, log: Path, supervisor: Supervisor) -> Worker:
        return ChildWorker(threads, log, supervisor.check_job, supervisor.report_detail)

    def profile(self, state_dir: Path) -> DeviceProfile:
        return read_profile(state_dir)


@dataclass(frozen=True)
class Setup:
    """The same for each run of a device."""

    host: Host
    local: LocalModel
    labels: Labels
    transport: Transport
    membership: Membership
    options: Options
    coordinator: str
    """Its address, to show."""
    conditions: Callable[[], str | None]
    """Why the device should not train now, if there is a reason."""

    def participant(self, enrolment: Enrolment, supervisor: Supervisor) -> Participant:
        """With a worker of its own, which lives until it is closed."""
        host, state = self.host, self.local.state
        return Participant(
            enrolment,
            self.local,
            self.transport,
            host.worker(self.options.threads, state.worker_log, supervisor),
            self.options,
            partial(host.profile, state.path),
            host.clock.now,
            supervisor.report,
        )
