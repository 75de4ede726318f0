"""A loopback proxy in front of the test's coordinator, which fails requests on demand."""

import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer

from fedfit_core.messages.protocol import PROTOCOL_HEADER
from tests.support.protocol import HEADERS

LOSE_REQUEST, LOSE_REPLY = "lose request", "lose reply"
CUT_REPLY, STRIP_TOKEN = "cut reply", "strip token"
_PAGE = b"<html>Please sign in to the Wi-Fi</html>"
IMPOSTORS = {
    "a portal": (200, {}, _PAGE),
    "an empty success": (204, {}, b""),
    "other JSON": (200, {}, b'{"status": "ok"}'),
    "a redirect": (302, {"Location": "http://portal.invalid/login"}, b""),
    **{f"a proxy's {status}": (status, {}, _PAGE) for status in (401, 403, 404, 413, 502)},
}
FAULTS = {name: name for name in (LOSE_REQUEST, LOSE_REPLY, CUT_REPLY, STRIP_TOKEN)} | IMPOSTORS


class FlakyProxy:
    """`fault(method, path)` returns None, a named fault, or (status, headers, body)."""

    def __init__(self, server, fault):
        self.seen = seen = []

        class Handler(BaseHTTPRequestHandler):
            def handle_request(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                seen.append((self.command, self.path, time.monotonic()))
                action = fault(self.command, self.path)
                if action in (None, LOSE_REPLY, CUT_REPLY, STRIP_TOKEN):
                    kept = (
                        "Content-Type",
                        PROTOCOL_HEADER,
                        action != STRIP_TOKEN and "Authorization",
                    )
                    headers = {name: value for name, value in self.headers.items() if name in kept}
                    reply = server.request(
                        self.command, self.path, None, content=body, headers=headers
                    )
                    length = len(reply.content) // (2 if action == CUT_REPLY else 1)
                    if action != LOSE_REPLY:
                        action = (reply.status_code, HEADERS, reply.content[:length])
                if isinstance(action, tuple):
                    status, headers, content = action
                    # A made-up refusal stands for the coordinator's own.
                    headers = (HEADERS if b'"code"' in content[:9] else {}) | headers
                    self.send_response(status)
                    for name, value in {**headers, "Content-Length": len(content)}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = do_PUT = handle_request

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # Devices abandon long polls.
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class BreakingLink:
    """Cuts every connection once it has carried so many bytes in one direction."""

    def __init__(self, port, most_bytes):
        self.carried = carried = {"up": 0, "down": 0}

        def relay(source, target, direction):
            left = most_bytes
            with suppress(OSError):
                while left and (data := source.recv(min(left, 2**16))):
                    target.sendall(data)
                    left, carried[direction] = left - len(data), carried[direction] + len(data)
            for end in (target, source):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

        class Handler(BaseRequestHandler):
            def handle(self):
                with socket.create_connection(("127.0.0.1", port)) as inner:
                    up = threading.Thread(target=relay, args=(self.request, inner, "up"))
                    up.start()
                    relay(inner, self.request, "down")
                    up.join()

        self._server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"

    __enter__, __exit__ = FlakyProxy.__enter__, FlakyProxy.__exit__
