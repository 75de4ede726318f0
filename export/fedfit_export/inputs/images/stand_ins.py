"""Make more calibration images of a few, or some of nothing."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from fedfit_export.inputs.images.decoding import decode
from fedfit_export.inputs.samples import Samples, SampleShape

_SHAPES_AN_IMAGE = 150


def random_crop(image: Samples, rng: np.random.Generator) -> Samples:
    """Perhaps mirrored, and scaled back to the image's own size."""
    rows, columns, channels = image.shape
    height, width = np.ceil(rng.uniform(0.45, 1) * np.array((rows, columns))).astype(int)
    top, left = rng.integers(0, (rows - height + 1, columns - width + 1))
    crop = image[top : top + height, left : left + width][:, :: rng.choice((1, -1))]
    picture = Image.fromarray(crop.squeeze(2) if channels == 1 else crop)
    return decode(picture, (rows, columns, channels), "crop", "rgb")[0]


def synthetic_images(shape: SampleShape, count: int) -> Iterator[Samples]:
    """Overlapping shapes of all sizes, whose edges and flat areas resemble those of photos."""
    rng, side = np.random.default_rng(0), 2 * max(shape[:2])
    for _ in range(count):
        colours = rng.uniform(0, 255, (8, 1)) + rng.normal(0, rng.uniform(5, 60), (8, 3))
        palette = [tuple(colour) for colour in colours.clip(0, 255).astype(int).tolist()]
        canvas = Image.new("RGB", (side, side), palette[0])
        draw = ImageDraw.Draw(canvas)
        for rank in range(1, rng.integers(10, _SHAPES_AN_IMAGE)):
            centre, radii = rng.uniform(0, side, 2), side * rng.uniform(0.05, 0.7, 2) / rank**0.6
            box, colour = [*(centre - radii), *(centre + radii)], palette[rng.integers(8)]
            corners = (centre + rng.uniform(-2, 2, (4, 2)) * radii).ravel().tolist()
            match rng.integers(3):
                case 0:
                    draw.ellipse(box, colour)
                case 1:
                    draw.rectangle(box, colour)
                case _:
                    draw.polygon(corners, colour)
        yield decode(canvas.filter(ImageFilter.GaussianBlur(rng.random())), shape, "crop", "rgb")[0]
