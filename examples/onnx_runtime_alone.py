"""Predict from an exported file with ONNX Runtime and Pillow, and no fedfit.

python onnx_runtime_alone.py MODEL.onnx PHOTO

This is for a model that stretches pictures, as is the default.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, photo = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
_, height, width, channels = session.get_inputs()[0].shape
with Image.open(photo) as image:
    upright = ImageOps.exif_transpose(image).convert("RGB" if channels == 3 else "L")
pixels = np.asarray(upright.resize((width, height), Image.Resampling.BILINEAR))
(probabilities,) = session.run(None, {"image": pixels.reshape(1, height, width, channels)})[0]
print(classes[probabilities.argmax()], f"{probabilities.max():.4f}")
