import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from edge_sdk import DataError, OutOfMemoryError, StoppedError, WorkerError
from edge_sdk.worker.link import as_fedfit_error
from edge_sdk.worker.process import ChildWorker
from tests.support import jobs
from tests.support.server import eventually, is_gone


@pytest.fixture
def make_worker(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))

    def make(**options):
        worker = ChildWorker(1, Path("worker.log"), **options)
        request.addfinalizer(worker.stop)
        return worker

    return make


def test_it_runs_at_low_priority_lives_across_jobs_and_ends_when_idle(make_worker):
    progress = []
    worker = make_worker(on_progress=lambda *told: progress.extend(told), idle_seconds=2)
    pid, niceness, has_torch = worker.run(jobs.describe)
    assert (niceness, has_torch, progress) == (min(19, os.nice(0) + 10), False, ["halfway", None])
    assert worker.run(jobs.describe)[0] == pid != os.getpid()
    eventually(lambda: is_gone(pid))
    assert worker.run(jobs.describe)[0] != pid


@pytest.mark.parametrize(
    ("job", "argument", "error", "message"),
    [
        (jobs.die_of, signal.SIGILL, WorkerError, "illegal instruction.*fedfit doctor"),
        (jobs.die_of, signal.SIGSEGV, WorkerError, "Segmentation fault"),
        (jobs.die_of, signal.SIGKILL, OutOfMemoryError, "lack of memory"),
        (jobs.fail_with, MemoryError(), OutOfMemoryError, "out of memory"),
        (jobs.fail_with, KeyError("oops"), WorkerError, "KeyError: 'oops'"),
        (jobs.fail_with, DataError("a bad photo"), DataError, "^a bad photo$"),
    ],
)
def test_a_crash_is_a_clear_exception_and_the_next_job_runs(
    make_worker, job, argument, error, message
):
    worker = make_worker()
    with pytest.raises(error, match=message):
        worker.run(job, argument)
    assert worker.run(jobs.describe)[0] > 0


def test_torchs_failure_to_allocate_counts_as_running_out_of_memory(make_worker):
    with pytest.raises(OutOfMemoryError):
        make_worker().run(jobs.allocate_too_much)


def test_a_held_job_stands_still_and_an_abandoned_one_ends(make_worker):
    log, sizes = Path("steps"), []

    def supervise():
        if log.exists():
            sizes.append(log.stat().st_size)
        if len(sizes) > 5 and len(set(sizes[-5:])) == 1:
            raise StoppedError
        return log.exists()

    children = set(psutil.Process().children())
    with pytest.raises(StoppedError):
        make_worker(supervise=supervise).run(jobs.count_in, log, 3000)
    assert set(psutil.Process().children()) == children


@pytest.mark.parametrize("forks", [False, True])
def test_no_worker_outlives_a_killed_app(make_worker, forks):
    script = f"""
import os, pathlib, sys
from edge_sdk.worker.process import ChildWorker
from tests.support import jobs
worker = ChildWorker(1, pathlib.Path("worker.log"))
pid = worker.run(jobs.describe)[0]
if {forks} and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(pid, flush=True)
worker.run(jobs.count_in, pathlib.Path("steps"), 100_000)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as app:
        pid = int(app.stdout.readline())
        eventually(Path("steps").exists)
        assert not is_gone(pid)
        app.kill()
        eventually(lambda: is_gone(pid))


@pytest.mark.parametrize("words", ["DefaultCPUAllocator: not enough memory", "bad allocation"])
def test_other_systems_words_for_a_lack_of_memory_are_known(words):
    assert isinstance(as_fedfit_error(RuntimeError(words)), OutOfMemoryError)
