"""Label a Raspberry Pi camera's frames, and keep the doubtful ones for somebody to sort.

python camera_loop.py URL JOIN_TOKEN [FOLDER_OF_FRAMES]

Move a frame from photos/ into photos/CLASS/, and the device trains on it in its next round.
The camera needs Picamera2, which Raspberry Pi OS has: make the venv with --system-site-packages.
On Bookworm, also run `pip install --force-reinstall simplejpeg`, as its own is for NumPy 1.
"""

import sys
import time
from pathlib import Path

from PIL import Image

from edge_sdk import Budget, Device

PHOTOS = Path("photos")
SURE = 0.8
MOST_UNSORTED = 500


def camera_frames():
    from picamera2 import Picamera2

    with Picamera2() as camera:
        camera.start()
        while True:
            yield camera.capture_image()
            time.sleep(1)


def folder_frames(folder):
    for path in sorted(Path(folder).rglob("*.*")):
        with Image.open(path) as frame:
            yield frame


url, join_token, *folder = sys.argv[1:]
PHOTOS.mkdir(exist_ok=True)
budget = Budget(memory_mb=300, latency_ms=50, threads=1)
with Device(url, token=join_token, state_dir="camera-state", budget=budget) as device:
    device.start(PHOTOS)
    for frame in folder_frames(*folder) if folder else camera_frames():
        prediction = device.predict(frame)
        print(f"{prediction.label} ({prediction.confidence:.0%})", flush=True)
        is_doubtful = prediction.confidence < SURE or prediction.familiar is False
        if is_doubtful and len(list(PHOTOS.glob("*.jpg"))) < MOST_UNSORTED:
            frame.convert("RGB").save(PHOTOS / f"{time.time_ns()}.jpg")
