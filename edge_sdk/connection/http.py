"""HTTP with finite timeouts, and every failure as one of fedfit's errors."""

import io
import ipaddress
import json
import os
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

from fedfit_core.formats.wire import in_pieces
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


def parse_url(text: str) -> httpx.URL:
    text = text.strip()
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text if "://" in text else f"http://{text}")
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
        self,
        url: str,
        interrupt: Callable[[], None] = lambda: None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._url, self._interrupt = parse_url(url), interrupt
        self.label = label_of(self._url)
        self._has_answered = False
        self._hurried = set[str]()
        self.is_exposed = self._url.scheme == "http" and not _is_loopback(self._url.host)
        try:
            self._client = httpx.Client(
                base_url=self._url,
                timeout=_TIMEOUT,
                # httpx would send even loopback traffic through a proxy named in the environment.
                trust_env=self._url.scheme == "https" or not _is_loopback(self._url.host),
                verify=_trust(self._url, ca_file or os.environ.get("FEDFIT_CA_FILE")),
            )
        except InputError:
            raise
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"the proxy or certificate settings are unusable: {error}") from error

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
        /,
        **query: float | str,
    ) -> Answer:
        """An answer of more than `limit` bytes is abandoned."""
        # A compressed answer could unpack to any size at once.
        headers = {"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"}
        headers[PROTOCOL_HEADER] = str(PROTOCOL)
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

    def _advice_on(self, failure: str) -> str:
        if "CERTIFICATE_VERIFY_FAILED" in failure:
            # Not final: a Pi's clock is wrong until it reaches a time server.
            if re.search("expired|not yet valid", failure):
                return ". Check this device's clock"
            if "mismatch" in failure:
                return ". Use a name that is in its certificate"
            return ". Name its authority with --ca-file"
        if self._has_answered:
            return ""
        if "WRONG_VERSION_NUMBER" in failure or "RECORD_LAYER_FAILURE" in failure:
            return ". It does not speak TLS: try http://"
        if self._url.scheme == "http" and re.search("disconnected|reset", failure):
            return ". If it has a certificate, use https://"
        if "refused" in failure and not _is_loopback(self._url.host):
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
            with closing(response := self._client.send(request, stream=True)):
                # Only an answer's start can take long.
                began, timeouts = time.perf_counter(), request.extensions["timeout"]
                timeouts["read"] = min(timeouts["read"], _STALL_SECONDS)
                for chunk in response.iter_raw():
                    if content.tell() + len(chunk) > limit:
                        raise _TooMuchError(f"{self.label} sent more than {limit:,} bytes")
                    content.write(chunk)
        except httpx.RequestError as error:
            reason = (str(error) or type(error).__name__) + self._advice_on(str(error))
            message = f"cannot reach the coordinator at {self.label}: {reason}"
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise UnreachableError(message) from error
            partial = answer(response) if response and response.is_success else None
            raise BrokenLinkError(message, partial) from error
        return response, answer(response)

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


def _trust(url: httpx.URL, ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | bool:
    if url.scheme == "http":
        # Loading certificates costs time and memory that plain HTTP does not need.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not ca_file:
        return _usual_authorities()
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        reason = (
            "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        )
        raise InputError(f"cannot use the certificate authority {ca_file}: {reason}") from error
    # From Python 3.13, that would reject an authority made by a plain `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _usual_authorities() -> ssl.SSLContext | bool:
    """The system's, which has a company's own, and certifi's, as a container may have none."""
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return True
    import certifi
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())
    return context


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
