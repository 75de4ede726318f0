"""What a device would read from some data, found without a coordinator."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.location import Location, Remarks
from edge_sdk.data.near_copies import first_of_scene
from edge_sdk.data.sources import left_out_notice, list_sources, read_with_thumbnails
from fedfit_core.support.classes import REMOVED, ClassIndex
from fedfit_core.support.errors import DataError
from fedfit_export.images import Decoder
from fedfit_export.pixels import Pixels

_SAMPLES_A_CLASS, _MOST_ROWS = 10, 40
_TILE, _GAP, _CAPTION = 96, 4, 16
_COLOURS = ("navy", "firebrick", "green", "darkorange", "purple", "teal")


@dataclass(frozen=True)
class Survey:
    counts: Counter[int]
    samples: dict[int, list[Pixels]]
    """Both by class index."""
    near_copies: list[list[str]]
    """Each group counts as one image."""
    conflicts: list[list[str]]
    """Each is one picture under several labels."""
    unreadable: list[str]
    remarks: Remarks


def survey(data: Location, classes: ClassIndex, decode: Decoder) -> Survey:
    remarks, rng, unreadable = Remarks(), np.random.default_rng(0), list[str]()
    counts, samples = Counter[int](), defaultdict[int, list[Pixels]](list)
    names, labels, thumbnails, contents = list[str](), list[int](), list[bytes](), list[int]()
    for source in list_sources(data, classes, remarks, are_recordings=bool(decode.signal)):
        try:
            for row, (pixels, label, thumbnail) in enumerate(
                read_with_thumbnails(source, decode, classes)
            ):
                counts[label] += 1
                names.append(f"{source.path}[{row}]" if source.label is None else source.path)
                labels.append(label)
                thumbnails.append(thumbnail)
                contents.append(hash(pixels.tobytes()))
                # An even sample, of a number that is not known yet.
                if counts[label] <= _SAMPLES_A_CLASS:
                    if label < _MOST_ROWS:
                        samples[label].append(pixels)
                elif label in samples and (at := rng.integers(counts[label])) < _SAMPLES_A_CLASS:
                    samples[label][at] = pixels
        except DataError as error:
            if source.label is None:
                raise
            unreadable.append(str(error))
    samples.pop(REMOVED, None)
    remarks.skipped += unreadable + left_out_notice(counts.pop(REMOVED, 0), classes)
    remarks.warnings += decode.warnings_for(len(names))
    scenes = first_of_scene(thumbnails, np.array(labels, np.int64)).tolist()
    conflicts = [
        group for group in _groups(contents) if len({labels[at] for at in group} - {UNLABELLED}) > 1
    ]
    near_copies, conflicting = (
        [[names[at] for at in group] for group in groups] for groups in (_groups(scenes), conflicts)
    )
    if decode.signal:
        # One recording's windows are no news.
        near_copies = [own for group in near_copies if len(own := sorted(set(group))) > 1]
        samples.update({label: list(map(_drawn, own)) for label, own in samples.items()})
    return Survey(counts, dict(samples), near_copies, conflicting, unreadable, remarks)


def _groups(keys: list[int]) -> list[list[int]]:
    """The positions of each key that has several."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return [group for group in positions.values() if len(group) > 1]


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
    height, width, _ = next(iter(rows.values()))[0].shape
    scale = max(_TILE, min(2 * _TILE, max(height, width))) / max(height, width)
    tile = (max(1, round(width * scale)), max(1, round(height * scale)))
    across, down = tile[0] + _GAP, tile[1] + _CAPTION + _GAP
    sheet = Image.new("RGB", (_SAMPLES_A_CLASS * across + _GAP, len(rows) * down), "white")
    for row, (caption, images) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((_GAP, row * down + 2), caption, "black")
        for column, pixels in enumerate(images):
            image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
            corner = (_GAP + column * across, row * down + _CAPTION)
            sheet.paste(image.resize(tile, Image.Resampling.NEAREST), corner)
    sheet.save(path, "PNG")
