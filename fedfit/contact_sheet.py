"""Draw a survey's samples on one picture."""

from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fedfit.survey import SAMPLES_A_CLASS
from fedfit_export.pixels import Pixels

_TILE, _GAP, _CAPTION = 96, 4, 16
_COLOURS = ("navy", "firebrick", "green", "darkorange", "purple", "teal")


def _drawn(window: Pixels) -> Pixels:
    """A signal as a small plot, with a line for each channel."""
    picture, values = Image.new("RGB", (2 * _TILE, _TILE), "whitesmoke"), window[0]
    across = np.linspace(0, picture.width - 1, len(values))
    down = (values.max() - values) / max(float(np.ptp(values)), 1e-30) * (picture.height - 1)
    for channel, colour in zip(down.T, cycle(_COLOURS)):
        ImageDraw.Draw(picture).line(np.column_stack([across, channel]).ravel().tolist(), colour)
    return np.asarray(picture)


def write_contact_sheet(rows: dict[str, list[Pixels]], path: Path) -> None:
    """A row for each caption. Small images keep their hard pixels, as the model has no others."""
    rows = {
        name: [one if one.dtype == np.uint8 else _drawn(one) for one in own]
        for name, own in rows.items()
    }
    height, width, _ = next(iter(rows.values()))[0].shape
    scale = max(_TILE, min(2 * _TILE, max(height, width))) / max(height, width)
    tile = (max(1, round(width * scale)), max(1, round(height * scale)))
    across, down = tile[0] + _GAP, tile[1] + _CAPTION + _GAP
    sheet = Image.new("RGB", (SAMPLES_A_CLASS * across + _GAP, len(rows) * down), "white")
    for row, (caption, images) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((_GAP, row * down + 2), caption, "black")
        for column, pixels in enumerate(images):
            image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
            corner = (_GAP + column * across, row * down + _CAPTION)
            sheet.paste(image.resize(tile, Image.Resampling.NEAREST), corner)
    sheet.save(path, "PNG")
