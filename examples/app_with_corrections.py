"""An app that predicts at once, trains in the background, and learns from its user's corrections.

python app_with_corrections.py URL JOIN_TOKEN

Type a photo's path for its label. Type `=` and a class to correct the last one. Ctrl-D ends it.
"""

import sys

from edge_sdk import Budget, DataError, Device

url, join_token = sys.argv[1:]
with Device(url, token=join_token, state_dir="app-state", budget=Budget(latency_ms=5)) as device:
    device.start()
    photo = None
    for line in map(str.strip, sys.stdin):
        try:
            if line.startswith("=") and photo:
                device.add(photo, line.removeprefix("="))
                print(f"noted; {device.status.rounds_trained} rounds trained so far", flush=True)
            elif line:
                prediction, photo = device.predict(line), line
                print(f"{prediction.label} ({prediction.confidence:.0%})", flush=True)
        except DataError as error:
            print(error, flush=True)
