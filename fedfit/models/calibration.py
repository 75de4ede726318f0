"""The images on which a pre-trained model's channels are ranked. They stay on this machine."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from edge_sdk.data.examples import UNLABELLED, Examples
from edge_sdk.data.given import DataLike, as_path
from edge_sdk.data.location import Remarks
from edge_sdk.data.sources import (
    list_sources,
    read_source,
    refuse_if_mostly_broken,
)
from fedfit_core.support.errors import DataError
from fedfit_export.images import Decoder, decode_image
from fedfit_export.pixels import ImageShape, Pixels

MOST_IMAGES = 256
_SHAPES_AN_IMAGE = 150


def load_calibration(data: DataLike, decode: Decoder) -> Examples:
    """An even sample. Labels and folder names do not matter."""

    def ignore(_: object) -> int:
        return UNLABELLED

    images, skipped, rng = list[Pixels](), list[str](), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        sources = list_sources(
            as_path(data, Path(folder) / "given.npz", replace(decode), ignore, lambda *_: None),
            ignore,
            are_recordings=bool(decode.signal),
        )
        seen = itertools.count()
        for index in rng.permutation(len(sources)):
            try:
                for pixels, _ in read_source(sources[index], decode, ignore):
                    # An archive's length is not known yet, so later images replace earlier ones.
                    if (number := next(seen)) < MOST_IMAGES:
                        images.append(pixels)
                    elif (place := rng.integers(number + 1)) < MOST_IMAGES:
                        images[place] = pixels
            except DataError as error:
                if sources[index].label is None:
                    raise
                skipped.append(str(error))
            if len(images) == MOST_IMAGES:
                break
    refuse_if_mostly_broken(len(images), skipped)
    if not images:
        raise DataError("there are no calibration images there")
    Remarks(skipped, decode.warnings_for(len(images))).log()
    return Examples.of(np.stack(images), np.full(len(images), UNLABELLED))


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
