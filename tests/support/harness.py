"""The round engine on a real database, with a clock that the test moves."""

from sqlalchemy import text

from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.operations import Actor
from fedfit_core.creation import NewFederation
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import TaskRequest
from tests.support.protocol import constant_changes, encoded, enrolment_request

ADMIN = Actor("a test")


class Harness:
    def __init__(self, location, database=None):
        self.location, self.now, self._bases = location, 1000.0, {}
        self.open(database)

    def open(self, database=None):
        self.database = database or Database(self.location)
        self.coordinator = Coordinator(self.database, lambda: self.now)

    def create(self, devices, **fields):
        request = NewFederation(name="f", **{"classes": ("a", "b"), "image_size": 8} | fields)
        self.spec, registry = request.to_spec(), self.coordinator.registry
        self.join_token = self.coordinator.administration.create(ADMIN, request)
        enrolments = [self.enrol() for _ in range(devices)]
        return [registry.device_for(enrolment.device_token) for enrolment in enrolments]

    def enrol(self, token=None, request=None):
        found = self.coordinator.access.recognise(token or self.join_token, ("join",))
        return self.coordinator.registry.enrol(found.id, request or enrolment_request())

    def ask(self, device, rung=5, **terms):
        return self.coordinator.leasing.request_task(device, TaskRequest(rung=rung, **terms))

    def task(self, device, rung=5, **terms):
        reply = self.ask(device, rung, **terms)
        if reply.task:
            self._bases[reply.task.id] = reply.progress.version
        return reply.task

    def upload(self, device, task, value=1.0, images=10, selection=None):
        changes = constant_changes(
            self.spec.layout, selection or self.spec.ladder[task.rung], value
        )
        self.coordinator.uploads.accept(
            device, task.id, encoded(changes, images, self._bases[task.id])
        )

    def train(self, device, rung=5, **update):
        self.upload(device, self.task(device, rung), **update)
        return self.sweep()

    def sweep(self):
        for round_ in self.coordinator.closing.due_rounds():
            self.coordinator.closing.publish(round_)
        return self.status().rounds_completed

    def status(self):
        return self.coordinator.inspection.status("f")

    def served(self, device, rung):
        return wire.decode(self.coordinator.downloads.for_serving(device, rung).content)

    def scalar(self, query):
        with self.database.read() as connection:
            return connection.scalar(text(query))

    def biases(self, device, rung=5):
        return self.served(device, rung)[0].arrays["conv1.bias"]
