"""Real devices and a real coordinator in one process, moved on one step at a time."""

from contextlib import closing, contextmanager

from edge_sdk.agent.enrolment import Membership
from edge_sdk.channels.privacy_filter import PrivacyRequirements
from edge_sdk.data.examples import LocalSamples
from edge_sdk.state.folder import StateFolder
from fedfit.simulation.transport import DirectTransport
from fedfit_coordinator.store import federations, versions
from fedfit_core.formats import wire
from tests.support.fleet import participant
from tests.support.harness import Harness
from tests.support.images import patterns


def images_of(count, seed):
    examples = patterns(count, seed, labels=(0, 1), side=8)
    return LocalSamples(examples, examples[:0], fingerprint=f"{count} {seed}")


class Recording:
    """Notes all that a device sends."""

    def __init__(self, transport, sent):
        self._transport, self._sent = transport, sent

    def __getattr__(self, name):
        def call(token, *arguments):
            self._sent.append((name, *arguments))
            return getattr(self._transport, name)(token, *arguments)

        return call


class PrivateFleet(Harness):
    """Each step opens its device from disk, and `restart` does that to the coordinator."""

    def __init__(self, folder, location, shares, **fields):
        super().__init__(location)
        fields["settings"] = {"min_steps": 1} | fields.get("settings", {})
        self.create(0, **fields)
        self.folder, self.shares, self.everyone = folder, shares, range(len(shares))
        self.images = [images_of(16, number) for number in self.everyone]
        self.sent, self.required = [[] for _ in shares], PrivacyRequirements()

    def restart(self):
        self.database.close()
        self.open()

    def close(self):
        self.database.close()

    @contextmanager
    def device(self, number):
        with closing(StateFolder(self.folder / f"device{number}")) as state:
            line = Recording(DirectTransport(self.coordinator), self.sent[number])
            enrolment = Membership(line, state, self.join_token, f"d{number}").start_run()
            one = participant(enrolment, state, line, self.shares[number], privacy=self.required)
            one.dataset.images = self.images[number]
            one.confirm_standing_update(one.check_in(None))
            yield one, state

    def train_all(self, numbers=None):
        """Returns each one's update as it was before any mask."""
        numbers, plain = numbers or self.everyone, {}
        for number in numbers:
            with self.device(number) as (one, state):
                one.train(one.request_task(300).task)
                pending = state.saved.pending
                file = pending.masking.update_file if pending.masking else pending.file
                plain[number] = wire.decode(state.read_blob(file))[0]
        return plain

    def step(self, numbers=None):
        """They send what is due, the others fall silent, and the coordinator moves on."""
        self.now, reports = self.now + 31, {}
        for number in self.everyone if numbers is None else numbers:
            with self.device(number) as (one, state):
                if state.saved.pending:
                    reports[number] = one.upload()
        self.sweep()
        return reports

    def round(self, numbers=None):
        plain = self.train_all(numbers)
        for _ in range(5 if self.spec.privacy.secure_aggregation else 1):
            self.step(numbers)
        return plain

    def state(self, version=None):
        with self.database.read() as connection:
            federation = federations.named(connection, "f")
            number = federation.version if version is None else version
            return versions.load(connection, versions.get(connection, federation.id, number))
