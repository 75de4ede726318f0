"""Run a command, and turn a user's mistake into one line and a non-zero exit status."""

import argparse
import importlib
import logging
import os
import signal
import struct
import sys
from collections.abc import Sequence
from typing import NoReturn

from fedfit.arguments import build_parser
from fedfit.commands import module_of
from fedfit_core.support.errors import FedfitError
from fedfit_core.support.files import keep_temporary_files_on_disk
from fedfit_core.support.process import without_collection


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    arguments = build_parser().parse_args(words or ["--help"])
    # By pointer size: a 32-bit Raspberry Pi OS reports a 64-bit machine.
    if struct.calcsize("P") < 8:
        return _fail("this Python is 32-bit, and ONNX Runtime and torch need a 64-bit one")
    for name in ("SIGTERM", "SIGHUP"):
        # `nohup` leaves SIGHUP ignored, and that must stand.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _exit_cleanly)
    keep_temporary_files_on_disk()
    from fedfit.terminal import LogHandler

    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[LogHandler()])
    try:
        status = run_command(arguments)
        sys.stdout.flush()
    except FedfitError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.filename is None:
            raise
        return _fail(f"cannot use {str(error.filename)[:300]}: {error.strerror}")
    return status


def run_command(arguments: argparse.Namespace) -> int:
    # Loaded late, so that `--help` is quick and no command needs another's extras.
    with without_collection():
        module = importlib.import_module(module_of(arguments.command))
    return getattr(module, f"run_{arguments.command}")(arguments) or 0


def _fail(message: str, status: int = 1) -> int:
    sys.stderr.write(f"fedfit: {message}\n")
    return status


def _exit_cleanly(number: int, _frame: object) -> NoReturn:
    """Unwind, so that leases are given back and child processes end."""
    raise SystemExit(128 + number)
