import shutil
from pathlib import Path

import numpy as np
import pytest

from edge_sdk.data.added import list_added, save_added
from edge_sdk.data.cache import SampleCache
from edge_sdk.data.sources import list_sources
from fedfit_core.support.classes import ClassIndex
from fedfit_core.support.errors import DataError
from fedfit_export.inputs import ImageModality
from tests.support.images import CLASSES, SIDE, patterns, write_folder

PHOTOS = Path("photos")


def load(path=PHOTOS, extra=()):
    sources = [*list_sources(Path(path), ClassIndex(CLASSES)), *extra]
    return SampleCache(Path("cache"), ImageModality((SIDE, SIDE, 3)), ClassIndex(CLASSES)).load(
        sources, lambda *_: None
    )


def contents(*parts):
    return sorted(
        (pixels.tobytes(), label)
        for part in parts
        for pixels, label in zip(part.pixels(), part.labels.tolist(), strict=True)
    )


def everything(images):
    return contents(images.training, images.hold_out)


def test_class_indices_come_from_the_federation():
    write_folder(PHOTOS, 20, labels=(2,))
    assert everything(load()) == contents(patterns(20, labels=(2,)))


def test_a_folder_as_people_keep_it_gives_the_same_images():
    write_folder(PHOTOS, 12)
    (PHOTOS / "rows").rename(PHOTOS / " Rows")
    (PHOTOS / "columns").rename("elsewhere")
    (PHOTOS / "columns").mkdir()
    (PHOTOS / "columns/2024").symlink_to(Path("elsewhere").absolute())
    (PHOTOS / "checks/loop").symlink_to(PHOTOS.absolute())
    (PHOTOS / "checks/0-2.png").rename(PHOTOS / "checks/0-2.JPG")
    for clutter in ("__MACOSX/rows/a.png", "checks/Thumbs.db", "checks/.DS_Store", "README.txt"):
        (PHOTOS / clutter).parent.mkdir(parents=True, exist_ok=True)
        (PHOTOS / clutter).write_text("clutter")
    (PHOTOS / "an empty class").mkdir()
    images = load()
    assert (everything(images), images.skipped) == (contents(patterns(12)), ())


def test_broken_files_are_skipped_and_listed_unless_they_are_most():
    write_folder(PHOTOS, 2)
    (PHOTOS / "rows/broken.jpg").write_text("<html>")
    (PHOTOS / "rows/gone.jpg").symlink_to("nowhere")
    images = load()
    assert len(images) == 2
    assert ["broken.jpg" in images.skipped[0], "gone.jpg" in images.skipped[1]] == [True, True]
    (PHOTOS / "rows/empty.jpg").touch()
    with pytest.raises(DataError, match="3 of 5 files are unreadable"):
        load()


def test_each_image_is_decoded_once_and_the_cache_follows_the_folder(monkeypatch):
    decoded, real = [], ImageModality.decode
    monkeypatch.setattr(ImageModality, "decode", lambda *args: decoded.append(args) or real(*args))
    write_folder(PHOTOS, 9)
    load()
    write_folder(PHOTOS, 3, seed=1)
    (PHOTOS / "rows/0-0.png").unlink()
    shutil.copy(PHOTOS / "rows/1-0.png", PHOTOS / "rows/0-3.png")
    expected = contents(
        patterns(9)[np.array([1, 2, 4, 5, 6, 7, 8])], patterns(3, 1), patterns(1, 1)
    )
    assert everything(load()) == expected
    assert len(decoded) == 9 + 3 + 1


@pytest.mark.parametrize("pattern", ["index.json", "*.pixels"])
def test_a_damaged_cache_is_rebuilt(pattern):
    write_folder(PHOTOS, 9)
    load()
    next(Path("cache").glob(pattern)).write_text("[1]")
    assert everything(load()) == contents(patterns(9))


def test_an_image_keeps_its_side_of_the_hold_out_as_the_folder_grows():
    write_folder(PHOTOS, 80)
    before = load()
    held_out, training = set(contents(before.hold_out)), set(contents(before.training))
    write_folder(PHOTOS, 80, seed=1)
    after = load()
    assert 3 <= len(held_out) <= 20
    assert held_out < set(contents(after.hold_out)) and training < set(contents(after.training))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x, y),
        lambda x, y: (x / 255, y.astype(np.float32)),
        lambda x, y: (x.transpose(0, 3, 1, 2).astype(np.float32), y[:, None].astype(np.uint8)),
        lambda x, y: (x, np.array(CLASSES)[y]),
    ],
)
def test_an_archive_gives_the_same_images_however_it_was_typed(convert):
    examples = patterns(10)
    x, y = convert(examples.pixels(), examples.labels)
    np.savez("data.npz", x=x, y=y)
    assert everything(load("data.npz")) == contents(examples)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((2, 8, 8))}, r"needs images in 'x'.*\['images'\]"),
        ({"x": np.zeros((2, 64))}, "N x H x W"),
        ({"x": np.zeros((2, 8, 8)), "y": [0]}, "2 images, and y has 1"),
        ({"x": np.zeros((2, 8, 8)), "y": [0, 3]}, "label 3 is outside"),
        ({"x": np.zeros((2, 8, 8)), "y": np.ones((2, 2))}, "one class index or class name"),
        ({"x": np.full((1, 8, 8), {}, object)}, "numbers"),
    ],
)
def test_a_bad_archive_is_refused_with_the_cause(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(DataError, match=f"data.npz: .*{message}"):
        load("data.npz")


def test_a_wrong_path_or_class_is_named():
    with pytest.raises(DataError, match="no folder or file photos"):
        load()
    write_folder(PHOTOS, 3)
    (PHOTOS / "rows").rename(PHOTOS / "row")
    with pytest.raises(DataError, match=r"unknown class 'row'.*'rows'"):
        load()


def test_adding_an_image_again_corrects_its_label():
    PHOTOS.mkdir()
    (pixels,) = patterns(1).pixels()
    for label in (-1, 0, 2):
        save_added(Path("added"), ImageModality(pixels.shape), pixels, label)
    assert everything(
        load(extra=list_added(Path("added"), [[name] for name in CLASSES], ClassIndex(CLASSES)))
    ) == [(pixels.tobytes(), 2)]


def test_an_image_relabelled_after_the_scan_is_not_counted_as_broken():
    PHOTOS.mkdir()
    (pixels,) = patterns(1).pixels()
    save_added(Path("added"), ImageModality(pixels.shape), pixels, 0)
    stale = list_added(Path("added"), [[name] for name in CLASSES], ClassIndex(CLASSES))
    save_added(Path("added"), ImageModality(pixels.shape), pixels, 1)
    assert (len(images := load(extra=stale)), images.skipped) == (0, ())


def test_a_correction_replaces_the_same_picture_in_the_folder():
    write_folder(PHOTOS, 1)
    (pixels,) = patterns(1).pixels()
    save_added(Path("added"), ImageModality(pixels.shape), pixels, 2)
    assert everything(
        load(extra=list_added(Path("added"), [[name] for name in CLASSES], ClassIndex(CLASSES)))
    ) == [(pixels.tobytes(), 2)]
