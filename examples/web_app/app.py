"""A local web page that labels a photo or a camera frame, takes a correction, and says "not sure".

python app.py URL JOIN_TOKEN [--state FOLDER] [--port PORT]

Start two, with a state folder and a port each. Then add a class with `fedfit classes NAME --add`,
show a few photos of it to one page, and watch the other learn it.
"""

import argparse
import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from edge_sdk import Device, FedfitError

SURE = 0.6
MOST_BYTES = 50 * 2**20


def predict(photo):
    answer = device.predict(photo)
    is_sure = answer.familiar is not False and answer.confidence >= SURE
    return {"label": answer.label, "confidence": answer.confidence, "sure": is_sure}


def status():
    now = device.status
    return {
        "doing": f"{now.phase}: {now.detail}",
        "classes": now.model.classes if now.model else [],
        "added": len(device.added()),
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, Path(__file__).with_name("page.html").read_bytes(), "text/html")

    def do_POST(self):
        # Any site that the user visits could send requests here. Only this page may.
        if self.headers["Origin"] != address:
            return self.reply_json(403, {"error": f"open this page as {address}"})
        if (length := int(self.headers["Content-Length"] or 0)) > MOST_BYTES:
            return self.reply_json(413, {"error": "that file is too large for a photo"})
        url, photo = urlsplit(self.path), self.rfile.read(length)
        label = parse_qs(url.query).get("label", [""])[0]
        actions = {
            "/status": status,
            "/predict": lambda: predict(photo),
            "/correct": lambda: device.add(photo, label),
            "/forget": lambda: device.remove(photo),
        }
        if url.path not in actions:
            return self.reply_json(404, {"error": "there is no such action"})
        try:
            return self.reply_json(200, actions[url.path]())
        except FedfitError as error:
            return self.reply_json(422, {"error": str(error)})

    def reply_json(self, code, value):
        self.reply(code, json.dumps(value).encode(), "application/json")

    def reply(self, code, body, kind):
        self.send_response(code)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("token")
parser.add_argument("--state", default="web-app-state")
parser.add_argument("--port", type=int, default=8480)
flags = parser.parse_args()

with (
    Device(flags.url, token=flags.token, state_dir=flags.state) as device,
    ThreadingHTTPServer(("127.0.0.1", flags.port), Handler) as server,
    suppress(KeyboardInterrupt),
):
    device.start()
    address = f"http://127.0.0.1:{server.server_port}"
    print(address, flush=True)
    server.serve_forever()
