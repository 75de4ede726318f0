"""Large bodies, both ways: what has crossed a link before it breaks need not cross it again."""

import time
from http import HTTPStatus

from edge_sdk.connection.http import Answer, BrokenLinkError, GatewayError, HttpClient
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import LARGEST_PIECE_BYTES, StoredPieces
from fedfit_core.support.errors import Cause, RefusedError, UnreachableError

# Within what nginx and Kubernetes' ingress take unless they are told otherwise.
_USUAL_PIECE_BYTES = 2**20
_SMALLEST_PIECE_BYTES = 8 * 2**10
# Pieces grow until one takes this long, as each costs a request and is stored twice.
_SECONDS_A_PIECE = 2.0


class Transfers:
    """A call goes on after a break for as long as it gains ground. Its repeat resumes too."""

    def __init__(self, client: HttpClient, pieces_path: str) -> None:
        self._client, self._pieces_path = client, pieces_path
        self._piece_bytes, self._most_bytes = _USUAL_PIECE_BYTES, LARGEST_PIECE_BYTES
        self._held: tuple[str, bytes] = ("", b"")

    def upload(
        self, method: str, path: str, token: str, body: bytes, limit: int, /, **query: float | str
    ) -> Answer:
        view, digest = memoryview(body), ""
        sent = sent_at_last_break = 0
        while True:
            piece = view[sent : sent + self._piece_bytes]
            try:
                if sent + len(piece) == len(body):
                    earlier = {"pieces": digest} if sent else {}
                    return self._client.exchange(
                        method, path, token, piece, limit, **query | earlier
                    )
                if not digest:
                    piece, digest = view[:0], wire.digest_of(body)
                    sent = sent_at_last_break = self._send_piece(token, digest, 0, piece)
                else:
                    sent = self._send_piece(token, digest, sent, piece)
            except RefusedError as error:
                if error.cause == Cause.LOST_PIECES:
                    raise UnreachableError(str(error)) from error
                if error.cause != Cause.PROXY or len(piece) <= _SMALLEST_PIECE_BYTES:
                    raise
                self._most_bytes = self._shrink(len(piece))
            except (BrokenLinkError, GatewayError) as error:
                if isinstance(error, BrokenLinkError) and error.partial:
                    raise
                self._shrink(len(piece) or self._piece_bytes)
                if sent <= sent_at_last_break and len(piece) <= _USUAL_PIECE_BYTES:
                    raise
                sent_at_last_break = sent

    def download(self, path: str, token: str, limit: int, /, **query: float | str) -> bytes:
        while True:
            held = self._held[1] if self._held[0] == path else b""
            try:
                answer = self._client.exchange("GET", path, token, None, limit, held, **query)
            except BrokenLinkError as error:
                content = _joined(held, error.partial) if error.partial else held
                self.hold(path, content if len(content) <= limit else b"")
                if not len(held) < len(content) <= limit:
                    raise
            else:
                self.hold(path, b"")
                return _joined(held, answer)

    def hold(self, path: str, start: bytes) -> None:
        """The start of a download. The coordinator checks that it still fits."""
        self._held = (path, start)

    def _send_piece(self, token: str, digest: str, offset: int, piece: memoryview) -> int:
        path, began = f"{self._pieces_path}/{digest}", time.perf_counter()
        answer = self._client.exchange("PUT", path, token, piece, offset=offset).content
        with self._client.believing(answer):
            received = StoredPieces.model_validate_json(answer).received
        if piece:
            room = min(4, _SECONDS_A_PIECE / max(1e-6, time.perf_counter() - began))
            self._piece_bytes = min(self._most_bytes, int(max(1, room) * len(piece)))
        return min(received, wire.length_in(digest))

    def _shrink(self, failed_bytes: int) -> int:
        if failed_bytes > _USUAL_PIECE_BYTES:
            # Some proxies hang up on a body that they find too large.
            self._piece_bytes = self._most_bytes = _USUAL_PIECE_BYTES
        else:
            self._piece_bytes = max(_SMALLEST_PIECE_BYTES, failed_bytes // 2)
        return self._piece_bytes


def _joined(held: bytes, answer: Answer) -> bytes:
    return held + answer.content if answer.status == HTTPStatus.PARTIAL_CONTENT else answer.content
