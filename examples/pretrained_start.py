"""Start a federation from ResNet-18, and train this device on a folder of class folders.

python pretrained_start.py PHOTOS [WEIGHTS]

WEIGHTS is a safetensors file or a name on Hugging Face.
"""

import sys
from pathlib import Path

from edge_sdk import Budget, Device
from fedfit import Admin

photos = Path(sys.argv[1])
created = Admin().create(
    "pretrained",
    classes=sorted(folder.name for folder in photos.iterdir() if folder.is_dir()),
    weights=sys.argv[2] if len(sys.argv) > 2 else "timm/resnet18.a1_in1k",
    image_size=64,
    sizes=[1 / 4],
    calibration=photos,  # Ranks the channels on this machine, so that the smaller size starts well.
)
with Device(created.url, token=created.join_token, budget=Budget(macs_fraction=1 / 4)) as device:
    model = device.train(photos, rounds=2).model
    print(
        f"{device.export('model.onnx')}: version {model.version}, {model.parameters:,} parameters"
    )
