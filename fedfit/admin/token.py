"""Where `fedfit serve` keeps the admin token, and admins find it."""

import os
from pathlib import Path

import platformdirs

from edge_sdk.network.http import clean_token
from fedfit_core.errors import InputError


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
