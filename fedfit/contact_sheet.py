"""Draw a survey's samples on one picture."""

from pathlib import Path

from PIL import Image, ImageDraw

from fedfit.survey import SAMPLES_A_CLASS
from fedfit_export.inputs.samples import Samples

_TILE, _GAP, _CAPTION = 96, 4, 16


def write_contact_sheet(rows: dict[str, list[Samples]], path: Path) -> None:
    """A row for each caption. Small images keep their hard pixels, as the model has no others."""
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
