"""HTTP with finite timeouts, and every failure as one of fedfit's errors."""

import io
import json
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, Self, TypeVar

import httpx
from pydantic import BaseModel

from edge_sdk.connection.trust import Trust, is_loopback
from fedfit_core.formats.wire import digest_of, in_pieces
from fedfit_core.messages.protocol import LONGEST_WAIT_SECONDS, PROTOCOL, PROTOCOL_HEADER
from fedfit_core.support.errors import (
    Cause,
    FormatError,
    InputError,
    NotCoordinatorError,
    Refusal,
    RefusedError,
    UnreachableError,
)
from fedfit_core.support.records import validating

Reply = TypeVar("Reply", bound=BaseModel)

_TIMEOUT = httpx.Timeout(60 + LONGEST_WAIT_SECONDS, connect=10)
_SHORT_TIMEOUT = httpx.Timeout(15, connect=10)
_STALL_SECONDS = 20
_LARGEST_JSON_BYTES = 16 * 2**20
_WORTH_RETRYING = (408, 425, 429)


def parse_url(text: str, *, plain_http: bool = False) -> httpx.URL:
    """Without a scheme, it is that which `fedfit serve` would use there."""
    text = text.strip()
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if not ("://" in text or plain_http or is_loopback(url.host)):
            url = httpx.URL(f"https://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise InputError(f"{text!r} is not a coordinator's URL, such as http://127.0.0.1:8470")


def label_of(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b"")).rstrip("/")


def clean_token(token: str) -> str:
    """A pasted token often ends in a line break. Never echo one: it may be nearly right."""
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InputError("a token is printable ASCII without spaces: copy it again")
    return token


class _TooMuchError(NotCoordinatorError, FormatError):
    pass


class Answer(NamedTuple):
    status: int
    content: bytes
    seconds: float
    """From its first byte to its last."""
    protocol: str | None


class BrokenLinkError(UnreachableError):
    """A connection was made, and lost. `partial` is what had come of a good answer."""

    def __init__(self, message: str, partial: Answer | None = None) -> None:
        super().__init__(message)
        self.partial = partial


class GatewayError(UnreachableError):
    """A proxy could not get the coordinator's answer."""


class HttpClient:
    """`interrupt` is called while a request is under way, and raises to abandon it."""

    def __init__(
        self, url: str, interrupt: Callable[[], None] = lambda: None, trust: Trust | None = None
    ) -> None:
        self._trust = trust = trust or Trust()
        self._url, self._interrupt = parse_url(url, plain_http=trust.allows_plain), interrupt
        self.label = label_of(self._url)
        self._has_answered = False
        self._hurried = set[str]()
        self._client, self._reconsidering = trust.open(self._url), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def hurry(self, path: str) -> None:
        """Give up on this path's answers early, as a late one is of no use."""
        self._hurried.add(path)

    def fetch(
        self,
        reply: type[Reply],
        method: str,
        path: str,
        token: str,
        body: BaseModel | None = None,
        **query: float,
    ) -> Reply:
        answer = self.exchange(method, path, token, body, _LARGEST_JSON_BYTES, **query)
        with self.believing(answer.content):
            message = reply.model_validate_json(answer.content)
        self._require_protocol(path, answer)
        return message

    @contextmanager
    def believing(self, content: bytes) -> Iterator[None]:
        """Around reading an answer, as only one that can be read is surely the coordinator's."""
        try:
            with validating("it"):
                yield
        except InputError as error:
            is_page = content.lstrip().startswith(b"<")
            cause = f"{len(content):,} bytes that may have been cut short or replaced ({error})"
            if is_page:
                cause = "a web page, as a network's sign-in page would"
            raise NotCoordinatorError(
                f"{self.label} did not answer as a fedfit coordinator does: it sent {cause}"
            ) from error

    def exchange(
        self,
        method: str,
        path: str,
        token: str,
        body: BaseModel | dict[str, Any] | bytes | memoryview | None = None,
        limit: int = _LARGEST_JSON_BYTES,
        held: bytes = b"",
        /,
        **query: float | str,
    ) -> Answer:
        """An answer of more than `limit` bytes is abandoned. `held` is the start of one."""
        # A compressed answer could unpack to any size at once.
        headers = {"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"}
        headers[PROTOCOL_HEADER] = str(PROTOCOL)
        if held:
            headers |= {"Range": f"bytes={len(held)}-", "If-Range": f'"{digest_of(held)}"'}
        if isinstance(body, BaseModel | dict):
            headers["Content-Type"] = "application/json"
            body = (json.dumps(body) if isinstance(body, dict) else body.model_dump_json()).encode()
        if body is not None:
            headers["Content-Length"] = str(len(body))
        request = self._client.build_request(
            method, path, content=in_pieces(body) if body else b"", params=query, headers=headers
        )
        timeout = _SHORT_TIMEOUT if path in self._hurried else _TIMEOUT
        request.extensions["timeout"] = timeout.as_dict()
        response, answer = self._in_thread(request, limit)
        if not response.is_success:
            raise self._failure(path, response, answer, len(body or b""))
        self._has_answered = True
        return answer

    def _require_protocol(self, path: str, answer: Answer) -> None:
        """Of an answer that is surely a coordinator's. One that names its protocol checks ours."""
        if path.startswith("v1/device/") and answer.protocol is None:
            raise RefusedError(
                Refusal.UPGRADE_REQUIRED,
                f"upgrade fedfit on the coordinator at {self.label}: it is older than this "
                "device's. Any model that the device has goes on predicting",
            )

    def _advice_on(self, error: httpx.RequestError) -> str:
        failure = str(error)
        if _is_untrusted(error):
            if self._trust.has_met_stranger:
                return (
                    ". The token does not name its authority: check the address, or get a new one"
                )
            # Not final: a Pi's clock is wrong until it reaches a time server.
            if re.search("expired|not yet valid|validity period", failure):
                return ". Check this device's clock"
            if re.search("mismatch|does not match", failure):
                return ". Use a name that is in its certificate"
            return ". Name its authority with --ca-file"
        if self._has_answered:
            return ""
        if "WRONG_VERSION_NUMBER" in failure or "RECORD_LAYER_FAILURE" in failure:
            return ". It does not speak TLS: try http://"
        if self._url.scheme == "http" and re.search("disconnected|reset", failure):
            return ". If it serves TLS, use https://"
        if "refused" in failure and not is_loopback(self._url.host):
            return ". A coordinator lets other machines in only with --host"
        return ""

    def _in_thread(self, request: httpx.Request, limit: int) -> tuple[httpx.Response, Answer]:
        """A blocked socket cannot be interrupted. Every request is repeatable."""
        outcome = Future[tuple[httpx.Response, Answer]]()

        def send() -> None:
            try:
                outcome.set_result(self._read(request, limit))
            except Exception as error:
                outcome.set_exception(error)

        self._interrupt()
        threading.Thread(target=send, name="fedfit-request", daemon=True).start()
        while not wait([outcome], timeout=0.1).done:
            self._interrupt()
        return outcome.result()

    def _read(self, request: httpx.Request, limit: int) -> tuple[httpx.Response, Answer]:
        response, content, began = None, io.BytesIO(), 0.0

        def answer(response: httpx.Response) -> Answer:
            seconds, protocol = time.perf_counter() - began, response.headers.get(PROTOCOL_HEADER)
            return Answer(response.status_code, content.getvalue(), seconds, protocol)

        try:
            with closing(response := self._send(request)):
                # Only an answer's start can take long.
                began, timeouts = time.perf_counter(), request.extensions["timeout"]
                timeouts["read"] = min(timeouts["read"], _STALL_SECONDS)
                for chunk in response.iter_raw():
                    if content.tell() + len(chunk) > limit:
                        raise _TooMuchError(f"{self.label} sent more than {limit:,} bytes")
                    content.write(chunk)
        except httpx.RequestError as error:
            reason = (str(error) or type(error).__name__) + self._advice_on(error)
            message = f"cannot reach the coordinator at {self.label}: {reason}"
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise UnreachableError(message) from error
            partial = answer(response) if response and response.is_success else None
            raise BrokenLinkError(message, partial) from error
        return response, answer(response)

    def _send(self, request: httpx.Request) -> httpx.Response:
        """A failed handshake has sent nothing, so the same request can go again."""
        client = self._client
        try:
            return client.send(request, stream=True)
        except httpx.ConnectError as error:
            with self._reconsidering:
                if self._client is client:
                    if not (_is_untrusted(error) and self._trust.reconsider(self._url)):
                        raise
                    self._client = self._trust.open(self._url)
                    client.close()
        return self._client.send(request, stream=True)

    def _failure(self, path: str, response: httpx.Response, answer: Answer, sent: int) -> Exception:
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        problem: Any = None
        with suppress(ValueError, RecursionError):
            problem = json.loads(answer.content)
        is_ours = isinstance(problem, dict) and {"code", "detail"} <= problem.keys()
        if response.is_server_error or response.status_code in _WORTH_RETRYING:
            hint = response.headers.get("Retry-After", "")
            reason = problem["detail"] if is_ours else status
            is_gateway = not is_ours and response.status_code in (502, 503, 504)
            return (GatewayError if is_gateway else UnreachableError)(
                f"the coordinator at {self.label} answered: {reason}",
                retry_after=float(hint) if hint.isdecimal() else None,
            )
        if is_ours and problem.get("cause") == Cause.NO_TOKEN:
            return NotCoordinatorError(
                f"the token did not reach {self.label}: a proxy drops the Authorization header"
            )
        if is_ours:
            self._require_protocol(path, answer)
            if problem["code"] == Refusal.UPGRADE_REQUIRED and answer.protocol == str(PROTOCOL):
                return NotCoordinatorError(
                    f"a proxy before {self.label} drops the {PROTOCOL_HEADER} header"
                )
            return RefusedError(str(problem["code"]), str(problem["detail"]), problem.get("cause"))
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            message = f"a proxy before {self.label} refused {sent:,} bytes as too large"
            return RefusedError(Refusal.TOO_LARGE, f"{message}: raise its limit", Cause.PROXY)
        if response.is_redirect:
            # Not followed, or the token would go wherever a portal points.
            target = ascii(response.headers.get("Location", "another address")[:200])[1:-1]
            advice = f"it points to {target}. That is a sign-in page, or the coordinator's new URL"
        elif self._has_answered:
            advice = "a proxy or the network's sign-in page is in the way"
        else:
            advice = "is that a fedfit coordinator's URL?"
        return NotCoordinatorError(f"{self.label} answered {status}: {advice}")


def _is_untrusted(error: BaseException | None) -> bool:
    """By the type, as each system has its own words for it."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
