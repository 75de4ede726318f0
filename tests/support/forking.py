"""Real processes that start at once, as forks of one that has the coordinator imported."""

import multiprocessing
import os
import resource
import sys

from fedfit import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "fedfit.commands.coordinator",
        "fedfit.admin.connection",
        "fedfit_coordinator.api.app",
        "fedfit_coordinator.server",
        "edge_sdk.data.examples",
    ]
)
_FIRST_PATH = os.environ.get("PYTHONPATH")


def can_fork():
    """Not if a new Python would import other code, or if coverage has to see it start."""
    is_measured = "COVERAGE_PROCESS_START" in os.environ
    return os.environ.get("PYTHONPATH") == _FIRST_PATH and not is_measured


class ForkedCommand:
    """What tests use of `subprocess.Popen`, for a fedfit command that logs to a file."""

    def __init__(self, words, log, env):
        arguments = (words, log, env, resource.getrlimit(resource.RLIMIT_NOFILE))
        self._process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()


def _run(words, log, env, open_files):
    os.environ.clear()
    os.environ.update(env)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.exit(cli.main(words))
