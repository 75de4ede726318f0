import argparse
import logging
import os
from contextlib import closing

from edge_sdk.connection.http import parse_url
from edge_sdk.state.files import write_atomically
from fedfit.admin.connection import admin_token_path, find_admin_token
from fedfit_core.support.errors import InputError
from fedfit_core.support.extras import require_extra
from fedfit_core.support.process import without_collection

logger = logging.getLogger(__name__)


def run_serve(arguments: argparse.Namespace) -> None:
    require_extra("coordinator", "fedfit serve")
    with without_collection():
        from fedfit_coordinator.api.app import create_app
        from fedfit_coordinator.coordinator import Coordinator
        from fedfit_coordinator.fleet.tokens import new_token
        from fedfit_coordinator.server import Server, Tls
        from fedfit_coordinator.store.database import Database

    _set_up_logging(arguments.log_format, arguments.log_level)
    if arguments.tls_key and not arguments.tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    tls = Tls(arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    public_url = str(parse_url(arguments.public_url)) if arguments.public_url else None
    if (token := find_admin_token()) is None:
        token = new_token("admin")
        write_atomically(admin_token_path(), f"{token}\n".encode(), private=True)
        logger.info("Made an admin token, and kept it in %s", admin_token_path())
    with closing(Database(arguments.db)) as database:
        app = create_app(Coordinator(database), token, public_url)
        server = Server(app, arguments.host, arguments.port, tls, arguments.keep_alive_seconds)
        if not (tls or server.is_loopback):
            logger.warning(
                "tokens and models cross the network in plain HTTP. "
                "Give --tls-cert and --tls-key, or put a proxy with TLS in front"
            )
        logger.info("Serving %s at %s", database.label, server.url)
        place = "FEDFIT_ADMIN_TOKEN" if os.environ.get("FEDFIT_ADMIN_TOKEN") else admin_token_path()
        logger.info(
            "That address has the dashboard, and /docs the API. Both take the token in %s", place
        )
        server.serve_until_stopped()


def _set_up_logging(kind: str, level: str) -> None:
    from fedfit_coordinator.logs import JsonFormatter

    for name in (__name__, "fedfit_coordinator"):
        logging.getLogger(name).setLevel(level.upper())
    if kind == "json":
        handler = logging.StreamHandler()
        handler.setFormatter(JsonFormatter())
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)
