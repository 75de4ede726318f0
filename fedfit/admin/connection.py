"""An admin's connection to a coordinator: its address, its token, and its paged lists."""

import hmac
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from pydantic import BaseModel

from edge_sdk.connection.http import (
    BrokenLinkError,
    GatewayError,
    HttpClient,
    clean_token,
    label_of,
    parse_url,
)
from edge_sdk.connection.transfers import Transfers
from edge_sdk.connection.trust import Trust
from fedfit.admin import DEFAULT_PORT
from fedfit_core.messages.admin import Page
from fedfit_core.support.errors import FedfitError, InputError, UnreachableError
from fedfit_core.support.records import validating
from fedfit_core.support.tokens import Token, proof_of

Reply = TypeVar("Reply", bound=BaseModel)
Body = BaseModel | dict[str, Any] | bytes | None


_PAGE = 1000
_RETRY_SECONDS = (0.1, 0.2, 0.5, 1, 2)
_LARGEST_ANSWER_BYTES = 2**30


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


class AdminConnection:
    def __init__(
        self,
        url: str | None,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
        *,
        plain_http: bool = False,
    ) -> None:
        self._given_url = url or os.environ.get("FEDFIT_URL")
        self._token = clean_token(token) if token else None
        self._trust = Trust(ca_file, self._vouches, plain_http=plain_http)

    def fetch(
        self, reply: type[Reply], method: str, path: str, body: Body = None, /, **query: Any
    ) -> Reply:
        content = self.send(method, path, body, **query)
        with validating("the answer is not a fedfit coordinator's"):
            return reply.model_validate_json(content)

    def items(
        self, kind: type[Page[Reply]], path: str, limit: int | None = None, /, **query: Any
    ) -> list[Reply]:
        """Page after page, until there are `limit` or no more."""
        found, cursor = list[Reply](), None
        while limit is None or len(found) < limit:
            size = _PAGE if limit is None else min(_PAGE, limit - len(found))
            page = self.fetch(kind, "GET", path, cursor=cursor, limit=size, **query)
            found += page.items
            if (cursor := page.next) is None:
                break
        return found

    def send(self, method: str, path: str, body: Body = None, /, **query: Any) -> bytes:
        token = self._required_token()
        given = {key: _encodable(value) for key, value in query.items() if value is not None}
        with HttpClient(self._url, trust=self._trust) as client:
            transfers, limit = Transfers(client, "v1/pieces"), _LARGEST_ANSWER_BYTES

            def attempt() -> bytes:
                if isinstance(body, bytes):
                    return transfers.upload(method, path, token, body, limit, **given).content
                if method == "GET":
                    return transfers.download(path, token, limit, **given)
                return client.exchange(method, path, token, body, limit, **given).content

            # Only that request would count twice if it did arrive the first time.
            return _with_retries(attempt, () if path.endswith("/extend") else _RETRY_SECONDS)

    @property
    def label(self) -> str:
        return label_of(parse_url(self._url, plain_http=self._trust.allows_plain))

    @cached_property
    def _url(self) -> str:
        """This machine's coordinator hangs up on plain HTTP if it serves TLS."""
        if self._given_url:
            return self._given_url
        address = f"127.0.0.1:{DEFAULT_PORT}"
        with HttpClient(address) as client, suppress(FedfitError):
            try:
                client.exchange("HEAD", "healthz", "none")
            except BrokenLinkError:
                return f"https://{address}"
        return f"http://{address}"

    def _required_token(self) -> str:
        if (token := self._token or find_admin_token()) is None:
            raise InputError(
                "no admin token: run `fedfit serve` as this user first, or set FEDFIT_ADMIN_TOKEN"
            )
        return token

    def _vouches(self, fingerprint: str, proof: str) -> bool:
        token = self._required_token()
        is_named = fingerprint == Token.parse(token).fingerprint
        return is_named or hmac.compare_digest(
            proof_of(fingerprint, token).encode(), proof.encode()
        )


def _with_retries(attempt: Callable[[], bytes], delays: Sequence[float]) -> bytes:
    """A proxy fails a request now and then, as when it reuses a connection that is closing."""
    try:
        for delay in delays:
            with suppress(GatewayError, BrokenLinkError):
                return attempt()
            time.sleep(delay)
        return attempt()
    except UnreachableError as error:
        if error.retry_after is not None or "certificate" in str(error).lower():
            raise
        raise UnreachableError(f"{error}. Start `fedfit serve`, or set FEDFIT_URL") from error


def _encodable(value: object) -> str:
    """A command line can hold bytes that are not UTF-8."""
    return str(value).encode(errors="replace").decode()
