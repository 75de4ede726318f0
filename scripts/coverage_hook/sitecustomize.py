"""For `make coverage`: a worker or coordinator saves what it ran just before it is killed."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

_kill = subprocess.Popen.kill


def save_and_die(*_):
    if (coverage := sys.modules.get("coverage")) and (current := coverage.Coverage.current()):
        current.save()
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after_saving(process):
    process.send_signal(signal.SIGUSR1)
    with suppress(subprocess.TimeoutExpired):
        process.wait(3)
    _kill(process)


signal.signal(signal.SIGUSR1, save_and_die)
subprocess.Popen.kill = kill_after_saving
