"""Small images of a kind that every model size can learn in seconds."""

import numpy as np
from PIL import Image

from edge_sdk.data.examples import Examples

CLASSES = ["rows", "columns", "checks"]
SIDE = 16


def patterns(count, seed=0, labels=(0, 1, 2), side=SIDE):
    """Noisy stripes and checks, in random colours and phases."""
    rng = np.random.default_rng(seed)
    y = np.resize(np.array(labels, np.int64), count)
    row, column = np.mgrid[:side, :side]
    images = []
    for label in y:
        across, down = ((axis + rng.integers(4)) // 2 % 2 for axis in (row, column))
        pattern = (across, down, across ^ down)[label][..., None]
        image = rng.uniform(20, 90, 3) + pattern * rng.uniform(60, 130, 3)
        images.append(image + rng.normal(0, 20, image.shape))
    return Examples.of(np.clip(images, 0, 255).astype(np.uint8), y)


def write_folder(folder, count, seed=0, labels=(0, 1, 2)):
    examples = patterns(count, seed, labels)
    for index, (pixels, label) in enumerate(zip(examples.pixels(), examples.labels, strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / CLASSES[label] / f"{seed}-{index}.png")
    return folder


def accuracy(predict, examples):
    answers = [predict(pixels).label for pixels in examples.pixels()]
    return np.mean(np.array(answers) == np.array(CLASSES)[examples.labels])
