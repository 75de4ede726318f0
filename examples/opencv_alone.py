"""Predict from an exported file with OpenCV's dnn module, and no fedfit.

python opencv_alone.py MODEL.onnx PHOTO HEIGHT WIDTH CLASS CLASS...

OpenCV does not read a model's metadata, so `fedfit status` tells the input's size and the classes.
This is for a colour model that stretches pictures, as is the default.
"""

import sys

import cv2

model, photo, height, width, *classes = sys.argv[1:]
height, width = int(height), int(width)
# OpenCV reads blue first, and the model takes red first.
pixels = cv2.cvtColor(cv2.imread(photo), cv2.COLOR_BGR2RGB)
network = cv2.dnn.readNetFromONNX(model)
network.setInput(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)[None])
(probabilities,) = network.forward("probabilities")
print(classes[probabilities.argmax()], f"{probabilities.max():.4f}")
