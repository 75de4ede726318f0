"""A real device and a real coordinator on one thread, in time that passes only while they wait."""

from collections import Counter
from contextlib import suppress

from edge_sdk import Budget, Device, StoppedError
from edge_sdk.agent.inbox import Clock
from edge_sdk.agent.steps import Run
from fedfit.simulation.transport import DirectTransport
from fedfit_core.support.errors import UnreachableError
from tests.support.harness import Harness
from tests.support.host import QuickHost

_LONGEST_RUN_SECONDS = 5_000


class Stage(Harness, QuickHost):
    """`faults` maps the name of a request to a function that answers or raises in its place."""

    def __init__(self, location, **fields):
        super().__init__(location)
        self.create(0, **{"settings": {"min_steps": 1}, "sizes": [1, 1 / 16]} | fields)
        self.requests, self.faults, self.statuses, self.is_away = [], {}, [], False
        self.clock, self._script, self._until = _StageClock(self), None, lambda: True

    def device(self, **options):
        class Staged(Device):
            _host = self

        options = {"max_celsius": None, "min_battery_percent": None} | options
        options |= {"budget": Budget(macs_fraction=1 / 16), "on_status": self.statuses.append}
        return Staged("http://127.0.0.1:1", token=self.join_token, **options)

    def play(self, device, data, script):
        """As `start` does. The script yields a condition or some seconds to wait for."""
        self._script, self._stop, self._is_over = script, device.stop, False
        with suppress(StoppedError):
            device._runner.run(Run(follows=True), data, _LONGEST_RUN_SECONDS)
        assert self._is_over

    def pass_time(self, seconds):
        self.now += seconds
        while self._script and self._until():
            if (wanted := next(self._script, None)) is None:
                self._script, self._is_over = None, True
                self._stop()
            else:
                end = None if callable(wanted) else self.now + wanted
                self._until = wanted if end is None else lambda end=end: self.now >= end

    def counts(self, since=0):
        return Counter(name for name, at in self.requests if at >= since)

    def times(self, name):
        return [at for other, at in self.requests if other == name]

    def transport(self, client):
        return _Line(self)


class _StageClock(Clock):
    def __init__(self, stage):
        self._stage = stage

    def now(self):
        return self._stage.now

    def receive(self, inbox, seconds):
        if seconds and inbox.empty():
            # A float's rounding must not leave a wait that is too short to move the clock.
            self._stage.pass_time(max(seconds, 1e-6))
        return None if inbox.empty() else inbox.get()


class _Line:
    def __init__(self, stage):
        self._stage = stage

    def __getattr__(self, name):
        stage = self._stage

        def call(*arguments):
            stage.requests.append((name, stage.now))
            if stage.is_away:
                raise UnreachableError("cannot reach it")
            answer = getattr(DirectTransport(stage.coordinator), name)
            if name == "await_version":
                for round_ in stage.coordinator.closing.due_rounds():
                    stage.coordinator.closing.publish(round_)
                if answer(*arguments).version <= arguments[1]:
                    stage.pass_time(arguments[2])
            return stage.faults.get(name, lambda ask: ask())(lambda: answer(*arguments))

        return call
