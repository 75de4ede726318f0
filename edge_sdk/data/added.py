"""Images that the app hands over one at a time, kept in the state folder at the model's size."""

import hashlib
from pathlib import Path

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.sources import Source
from edge_sdk.files import write_atomically
from fedfit_export.images import Pixels


def save_added(folder: Path, pixels: Pixels, label: int) -> None:
    """Adding the same image again replaces its label."""
    from fedfit_export.decoding import encode_png

    identity = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
    # Subfolders keep the search for an earlier label short.
    path = folder / identity[:2] / f"{identity}.{label}.png"
    write_atomically(path, encode_png(pixels))
    for earlier in path.parent.glob(f"{identity}.*.png"):
        if earlier != path:
            earlier.unlink(missing_ok=True)


def list_added(folder: Path) -> list[Source]:
    files = sorted(folder.glob("*/[0-9a-f]*.*.png"))
    sources = (Source.of(str(file), int(file.name.split(".")[1])) for file in files)
    return [source._replace(corrects=source.label != UNLABELLED) for source in sources]
