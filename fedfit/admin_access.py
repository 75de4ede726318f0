"""How admin commands find the coordinator and its token."""

import argparse
import os
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import BaseModel

from edge_sdk.network.http import HttpClient, clean_token
from fedfit.arguments import DEFAULT_PORT
from fedfit_core.errors import InputError, UnreachableError

Reply = TypeVar("Reply", bound=BaseModel)


def admin_token_path() -> Path:
    return platformdirs.user_config_path("fedfit", appauthor=False) / "admin-token"


def find_admin_token() -> str | None:
    if token := os.environ.get("FEDFIT_ADMIN_TOKEN"):
        return clean_token(token)
    try:
        return clean_token(admin_token_path().read_text())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the admin token in {admin_token_path()}: {error}") from error


def ask_coordinator(
    arguments: argparse.Namespace,
    reply: type[Reply],
    method: str,
    path: str,
    body: BaseModel | None = None,
) -> Reply:
    url = arguments.url or os.environ.get("FEDFIT_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"
    if (token := find_admin_token()) is None:
        raise InputError(
            "no admin token: run `fedfit serve` as this user first, or set FEDFIT_ADMIN_TOKEN"
        )
    with HttpClient(url) as client:
        try:
            return client.fetch(reply, method, path, token, body)
        except UnreachableError as error:
            raise UnreachableError(f"{error}. Start `fedfit serve`, or set FEDFIT_URL") from error
