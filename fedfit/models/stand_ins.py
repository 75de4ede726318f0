"""Make more calibration images of a few, or some of nothing."""

import itertools

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from edge_sdk.data.examples import UNLABELLED, Examples
from fedfit.models.calibration import MOST_IMAGES
from fedfit_export.images import decode_image
from fedfit_export.pixels import ImageShape

_SHAPES_AN_IMAGE = 150


def with_views(images: Examples, count: int) -> Examples:
    """Topped up with crops, or a signal's shifts. Late layers need hundreds of images."""
    rng, pixels = np.random.default_rng(0), images.sample(count).pixels()
    views, shape = list(pixels), pixels.shape[1:]
    for image in itertools.islice(itertools.cycle(pixels), count - len(pixels)):
        if image.dtype != np.uint8:
            views.append(np.roll(image, rng.integers(shape[1]), axis=1))
            continue
        height, width = np.ceil(rng.uniform(0.45, 1) * np.array(shape[:2])).astype(int)
        top, left = rng.integers(0, (shape[0] - height + 1, shape[1] - width + 1))
        crop = image[top : top + height, left : left + width][:, :: rng.choice((1, -1))]
        views.append(
            decode_image(Image.fromarray(crop.squeeze(2) if shape[2] == 1 else crop), shape)
        )
    return Examples.of(np.stack(views), np.full(count, UNLABELLED))


def synthetic_images(shape: ImageShape) -> Examples:
    """Overlapping shapes of all sizes, whose edges and flat areas resemble those of photos."""
    rng, side = np.random.default_rng(0), 2 * max(shape[:2])
    images = []
    for _ in range(MOST_IMAGES):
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
        images.append(decode_image(canvas.filter(ImageFilter.GaussianBlur(rng.random())), shape))
    return Examples.of(np.stack(images), np.full(len(images), UNLABELLED))
