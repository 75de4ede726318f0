"""Run a command, and turn a user's mistake into one line and a non-zero exit status."""

import argparse
import logging
import os
import pkgutil
import signal
import struct
import sys
from collections.abc import Sequence
from typing import NoReturn

from fedfit.commands import COMMANDS
from fedfit_core.support.errors import FedfitError
from fedfit_core.support.files import keep_temporary_files_on_disk
from fedfit_core.support.process import without_collection


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    # By pointer size: a 32-bit Raspberry Pi OS reports a 64-bit machine.
    if struct.calcsize("P") < 8:
        return _fail("this Python is 32-bit, and ONNX Runtime and torch need a 64-bit one")
    for name in ("SIGTERM", "SIGHUP"):
        # `nohup` leaves SIGHUP ignored, and that must stand.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _exit_cleanly)
    keep_temporary_files_on_disk()
    try:
        status = run_command(words)
        sys.stdout.flush()
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        return ending.code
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


def run_command(words: Sequence[str]) -> int:
    with without_collection():
        flags = vars(build_parser(words).parse_args(words))
    from fedfit.terminal import LogHandler

    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[LogHandler()])
    command, parser = flags.pop("_chosen")
    return command.from_flags(flags, parser).run() or 0


def build_parser(words: Sequence[str] | None = None) -> argparse.ArgumentParser:
    """Given `words`, it loads only their command, so that `--help` is quick."""
    root = argparse.ArgumentParser(
        prog="fedfit",
        description="Federated learning in which every device gets a model that fits it.",
        epilog="New here? Run: fedfit demo",
    )
    root.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version"
    )
    choices = {"": root.add_subparsers(required=True, metavar="COMMAND")}
    for name, (place, summary) in COMMANDS.items():
        above, _, word = name.rpartition(" ")
        parser = choices[above].add_parser(
            word, help=summary, description=summary, allow_abbrev=False
        )
        if place is None:
            choices[name] = parser.add_subparsers(required=True, metavar="COMMAND")
        elif words is None or name.split() == list(words[: len(name.split())]):
            command = pkgutil.resolve_name(f"fedfit.commands.{place}")
            command.add_flags(parser)
            parser.set_defaults(_chosen=(command, parser))
    return root


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"fedfit {version('fedfit')}")  # noqa: T201
        parser.exit()


def _fail(message: str, status: int = 1) -> int:
    sys.stderr.write(f"fedfit: {message}\n")
    return status


def _exit_cleanly(number: int, _frame: object) -> NoReturn:
    """Unwind, so that leases are given back and child processes end."""
    raise SystemExit(128 + number)
