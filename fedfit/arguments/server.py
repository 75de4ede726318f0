"""The flags of commands that open the coordinator's database. Each has an environment variable."""

import os
from pathlib import Path
from typing import Any

from fedfit.arguments.common import (
    DEFAULT_PORT,
    Parser,
    one_of,
    whole,
)


def _setting(
    parser: Parser, flag: str, meaning: str, default: str | None = None, **options: Any
) -> None:
    variable = "FEDFIT" + flag[1:].replace("-", "_").upper()
    sources = f"{variable}, or {default}" if default else variable
    value = os.environ.get(variable) or default
    parser.add_argument(flag, default=value, help=f"{meaning} ({sources})", **options)


def _database(parser: Parser) -> None:
    _setting(parser, "--db", "a SQLite file, or postgresql://...", "fedfit.db", metavar="URL")


def serve(parser: Parser) -> None:
    _database(parser)
    _setting(parser, "--host", "0.0.0.0 lets other machines in", "127.0.0.1")
    _setting(parser, "--port", "0: any free one", str(DEFAULT_PORT), type=whole(0, 65_535))
    _setting(parser, "--public-url", "where devices reach it", metavar="URL")
    _setting(parser, "--tls-cert", "serve HTTPS with this chain", type=Path, metavar="FILE.pem")
    _setting(parser, "--tls-key", "its private key", type=Path, metavar="FILE.pem")
    meaning = "for an idle connection; above any proxy's own"
    _setting(parser, "--keep-alive-seconds", meaning, "650", type=whole(1), metavar="S")
    _setting(parser, "--log-format", "text or json", "text", type=one_of("text", "json"))
    levels = one_of("debug", "info", "warning", "error")
    _setting(parser, "--log-level", "debug adds every request", "info", type=levels)


def backup(parser: Parser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the backup, which is a SQLite file"
    )
    _database(parser)


def restore(parser: Parser) -> None:
    backup(parser)
    parser.add_argument(
        "--replace", action="store_true", help="overwrite a database that is in use"
    )
