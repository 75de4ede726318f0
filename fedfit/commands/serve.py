import logging
import os
from contextlib import closing
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from edge_sdk.connection.http import parse_url
from edge_sdk.state.files import write_atomically
from fedfit.admin.connection import DEFAULT_PORT, admin_token_path, find_admin_token
from fedfit.commands._command import Command
from fedfit_core.support.errors import InputError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.process import without_collection

logger = logging.getLogger(__name__)


class DatabaseSettings(Command, env_prefix="FEDFIT_", env_ignore_empty=True):
    db: str = Field(default="fedfit.db", description="A SQLite file, or postgresql://...")


class Serve(DatabaseSettings, cli_show_env_vars=True):
    host: str = Field("127.0.0.1", description="0.0.0.0 lets other machines in")
    port: int = Field(DEFAULT_PORT, ge=0, le=65_535, description="0 takes any free one")
    public_url: str | None = Field(None, description="Where devices reach it")
    tls_cert: Path | None = Field(None, description="Serve HTTPS with this PEM chain")
    tls_key: Path | None = Field(None, description="Its private key")
    keep_alive_seconds: PositiveInt = Field(
        650, description="For an idle connection; above any proxy's own"
    )
    log_format: Literal["text", "json"] = Field("text", description="Of each line")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="At debug, every request is logged"
    )

    def run(self) -> None:
        require_extra("coordinator", "fedfit serve")
        with without_collection():
            from fedfit_coordinator.api.app import create_app
            from fedfit_coordinator.coordinator import Coordinator
            from fedfit_coordinator.server import Server, Tls
            from fedfit_coordinator.store.database import Database

        _set_up_logging(self.log_format, self.log_level)
        if self.tls_key and not self.tls_cert:
            raise InputError("--tls-key needs --tls-cert")
        tls = Tls(self.tls_cert, self.tls_key) if self.tls_cert else None
        public_url = str(parse_url(self.public_url)) if self.public_url else None
        token = find_admin_token() or _make_admin_token()
        with closing(Database(self.db)) as database:
            app = create_app(Coordinator(database), token, public_url)
            server = Server(app, self.host, self.port, tls, self.keep_alive_seconds)
            if not (tls or server.is_loopback):
                logger.warning(
                    "tokens and models cross the network in plain HTTP. "
                    "Give --tls-cert and --tls-key, or put a proxy with TLS in front"
                )
            logger.info("Serving %s at %s", database.label, server.url)
            logger.info(
                "That address has the dashboard, and /docs the API. Both take the token in %s",
                "FEDFIT_ADMIN_TOKEN"
                if os.environ.get("FEDFIT_ADMIN_TOKEN")
                else admin_token_path(),
            )
            server.serve_until_stopped()


def _make_admin_token() -> str:
    from fedfit_coordinator.store.tokens import new_token

    token = new_token("admin")
    write_atomically(admin_token_path(), f"{token}\n".encode(), private=True)
    logger.info("Made an admin token, and kept it in %s", admin_token_path())
    return token


def _set_up_logging(kind: str, level: str) -> None:
    from fedfit_coordinator.logs import JsonFormatter

    for name in (__name__, "fedfit_coordinator"):
        logging.getLogger(name).setLevel(level.upper())
    if kind == "json":
        handler = logging.StreamHandler()
        handler.setFormatter(JsonFormatter())
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)
