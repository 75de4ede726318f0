"""A host for real devices that starts no process, times nothing, and hardly waits."""

import threading
import time
from functools import cache

from edge_sdk import jobs
from edge_sdk.agent.host import Host
from edge_sdk.agent.inbox import Clock
from edge_sdk.connection.transport import HttpTransport
from edge_sdk.learners.base import TrainingCost
from edge_sdk.resources import read_profile
from edge_sdk.worker.link import Link

profile = cache(read_profile)
_SPEED = 25
_COST = TrainingCost(step_seconds=1e-3, overhead_seconds=0, peak_bytes=1, upload_bytes=1)


class InlineWorker(Link):
    """Its measurements are fixed, as real ones would be those of the test process."""

    def __init__(self, supervisor=None):
        self._supervisor = supervisor

    def run(self, job, *args):
        self.checkpoint()
        if job is jobs.measure_training:
            return _COST
        return job(self, *args)

    def stop(self):
        pass

    def progress(self, detail, fraction=None):
        if self._supervisor:
            self._supervisor.report_detail(detail, fraction)

    def checkpoint(self):
        while self._supervisor and self._supervisor.check_job():
            self._supervisor.sleep(0.1)


class HurriedClock(Clock, threading.local):
    """Work takes its real time, and most of each wait is skipped. Each thread has its own."""

    skipped = 0.0

    def now(self):
        return time.monotonic() + self.skipped

    def receive(self, inbox, seconds):
        return self.hurry(lambda short: Clock.receive(self, inbox, short), seconds)

    def hurry(self, wait, seconds):
        began = time.monotonic()
        result = wait(seconds / _SPEED)
        if time.monotonic() - began >= seconds / _SPEED:
            self.skipped += seconds - seconds / _SPEED
        return result


class QuickHost(Host):
    clock = HurriedClock()

    def transport(self, client):
        clock = self.clock

        class Hurried(HttpTransport):
            def await_version(self, token, after, seconds):
                poll = super().await_version
                return clock.hurry(lambda short: poll(token, after, short), seconds)

        return Hurried(client)

    def worker(self, threads, log, supervisor):
        return InlineWorker(supervisor)

    def profile(self, state_dir):
        return profile()


class ProcessHost(QuickHost):
    """The same with a real worker. Unless that `measures`, its measurements are the fixed ones."""

    def __init__(self, measures=False):
        self._measures = measures

    def worker(self, threads, log, supervisor):
        worker = Host.worker(self, threads, log, supervisor)
        if not self._measures:
            run = worker.run
            worker.run = lambda job, *args: (
                _COST if job is jobs.measure_training else run(job, *args)
            )
        return worker
