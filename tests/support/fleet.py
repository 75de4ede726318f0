"""The shipped device and coordinator code in one process, on real state folders and SQLite."""

import time
from contextlib import closing, contextmanager

from edge_sdk import Budget
from edge_sdk.agent.enrolment import Membership
from edge_sdk.agent.participant import Options, Participant
from edge_sdk.local.model import LocalModel
from edge_sdk.state.folder import StateFolder
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_core.creation import NewFederation
from tests.support.harness import ADMIN
from tests.support.host import InlineWorker, profile
from tests.support.images import CLASSES, SIDE


def participant(enrolment, state, transport, share, **options):
    """On the inline worker."""
    options = Options(Budget(macs_fraction=share), **options)
    local = LocalModel(state, options.budget, 1)
    return Participant(
        enrolment, local, transport, InlineWorker(), options, profile, time.monotonic
    )


class Fleet:
    """`devices` maps a name to its share of the MACs and its images."""

    def __init__(self, folder, devices, start=None, **fields):
        self.folder, self.devices, self.reports = folder, devices, []
        folder.mkdir(exist_ok=True)
        request = NewFederation(**{"name": "f", "classes": CLASSES, "image_size": SIDE} | fields)
        self.spec = request.to_spec()
        self._database = Database(str(folder / "db"))
        with self.coordinator() as coordinator:
            self._token = coordinator.administration.create(ADMIN, request, start)

    @contextmanager
    def coordinator(self):
        """A new one, on new connections. Only the compiled queries are kept."""
        with closing(self._database):
            yield Coordinator(self._database)

    def run(self, rounds, devices=None):
        """Starts everything from disk, and returns each device's ONNX file after the rounds."""
        devices = devices or self.devices
        with self.coordinator() as coordinator:
            members = {name: self._open(coordinator, name, *devices[name]) for name in devices}
            for _ in range(rounds):
                tasks = [member.request_task(10**6).task for member, _ in members.values()]
                for task, (member, _) in zip(tasks, members.values(), strict=True):
                    member.train(task)
                    self.reports.append(member.upload())
                for round_ in coordinator.closing.due_rounds():
                    coordinator.closing.publish(round_)
            files = {}
            for name, (member, state) in members.items():
                # Judged afresh: which earlier model is in place must not matter here.
                state.commit(model=None)
                member.personalise()
                files[name] = state.read_model()
                state.close()
            return files

    def roll_back(self, version):
        with self.coordinator() as coordinator:
            coordinator.administration.roll_back(ADMIN, self.spec.name, version)

    def _open(self, coordinator, name, fraction, images):
        state, transport = StateFolder(self.folder / name), DirectTransport(coordinator)
        enrolment = Membership(transport, state, self._token, name).start_run()
        member = participant(enrolment, state, transport, fraction)
        member.dataset.images = images
        return member, state
