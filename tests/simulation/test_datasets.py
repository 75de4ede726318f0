import gzip
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge_sdk import DataError
from fedfit.simulation.datasets import load_dataset, read_idx
from fedfit.simulation.scenario import Data
from tests.support.images import CLASSES, write_folder

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (9, 6, 6), np.uint8)
COLOUR = RNG.integers(0, 256, (12, 32, 32, 3), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3


def load(path="set", by_folder=False, **fields):
    return load_dataset(Data(path=path, **fields), Path(), by_folder=by_folder)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_idx(name, images=GREY, labels=LABELS[:9], test="t10k", pack=gzip.compress):
    for part, rows in (("train", slice(6)), (test, slice(6, None))):
        write(name.format(part=part, what="images", rank=3), pack(idx(images[rows])))
        write(name.format(part=part, what="labels", rank=1), pack(idx(labels[rows])))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("set/{part}-{what}-idx{rank}-ubyte.gz", gzip.compress),
        ("set/{part}-{what}-idx{rank}-ubyte.gz", bytes),
        ("set/{part}-{what}.idx{rank}-ubyte", bytes),
        ("set/MNIST/raw/{part}-{what}-idx{rank}-ubyte", bytes),
        ("set/{part}-{what}-idx{rank}-ubyte/{part}-{what}-idx{rank}-ubyte", bytes),
    ],
)
def test_idx_files_read_the_same_however_they_were_saved(name, pack):
    write_idx(name, pack=pack)
    dataset = load()
    assert np.array_equal(dataset.pixels, GREY[..., None])
    assert dataset.labels.tolist() == LABELS[:9].tolist() and dataset.test.tolist() == [6, 7, 8]


def test_emnist_is_turned_upright_and_one_of_its_sets_is_chosen():
    for subset, first in (("letters", 1), ("digits", 0)):
        name = f"set/emnist-{subset}-{{part}}-{{what}}-idx{{rank}}-ubyte.gz"
        write_idx(name, GREY.swapaxes(1, 2), LABELS[:9] + first, test="test")
    with pytest.raises(DataError, match=r"data\.subset .* 'digits', 'letters'"):
        load()
    letters = load(subset="letters")
    assert np.array_equal(letters.pixels[..., 0], GREY)
    assert letters.classes == ("1", "2", "3") and letters.labels.max() == 2


@settings(suppress_health_check=list(HealthCheck))
@given(st.integers(0, 30), st.binary(max_size=6), st.integers(0, 400))
def test_a_damaged_idx_file_is_refused_or_read_whole(at, junk, length):
    good = idx(GREY)
    content = (good[:at] + junk + good[at + len(junk) :])[:length]
    write("file", content)
    with suppress(DataError):
        assert idx(read_idx(Path("file"))) == content


def cifar(rows, *labels):
    planes = COLOUR[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
    return np.column_stack([*(label[rows] for label in labels), planes]).tobytes()


def test_cifar_10_is_found_inside_the_folder_that_its_archive_makes():
    for number in range(5):
        batch = cifar(slice(2 * number, 2 * number + 2), LABELS)
        write(f"set/cifar-10-batches-bin/data_batch_{number + 1}.bin", batch)
    write("set/cifar-10-batches-bin/test_batch.bin", cifar(slice(10, 12), LABELS))
    write("set/cifar-10-batches-bin/batches.meta.txt", b"ship\r\ncat\r\ndog\r\n\r\n")
    dataset = load()
    assert np.array_equal(dataset.pixels, COLOUR) and len(dataset.training) == 10
    assert dataset.classes == ("ship", "cat", "dog")
    assert load(image_size=8, channels=1).pixels.shape == (12, 8, 8, 1)
    write("set/cifar-10-batches-bin/test_batch.bin", cifar(slice(10, 12), LABELS)[:-1])
    with pytest.raises(DataError, match=r"test_batch\.bin is cut short"):
        load()


def test_cifar_100_uses_its_fine_labels():
    write("set/train.bin", cifar(slice(9), 0 * LABELS, LABELS))
    write("set/test.bin", cifar(slice(9, 12), 0 * LABELS, LABELS))
    dataset = load()
    assert np.array_equal(dataset.pixels, COLOUR) and np.array_equal(dataset.labels, LABELS)


@pytest.mark.parametrize(
    "images", [COLOUR, COLOUR / 255, COLOUR.astype(np.int64), COLOUR.transpose(0, 3, 1, 2)]
)
def test_an_archive_in_keras_naming_reads_the_same_in_any_layout(images):
    np.savez("a.npz", x_train=images[:9], y_train=LABELS[:9], x_test=images[9:], y_test=LABELS[9:])
    dataset = load("a.npz")
    assert np.array_equal(dataset.pixels, COLOUR) and dataset.test.tolist() == [9, 10, 11]


def test_image_folders_may_be_flat_or_in_train_and_test_or_one_for_each_device(caplog):
    write_folder(Path("set/Train"), 9), write_folder(Path("set/test"), 4, labels=(0, 1))
    write("set/test/rows/broken.jpg", b"<html>"), write("set/.DS_Store", b"")
    dataset = load()
    assert dataset.classes == tuple(sorted(CLASSES)) and "broken.jpg" in caplog.text
    assert (len(dataset.training), len(dataset.test)) == (9, 4)
    assert len(load("set/Train").test) == 0
    folders = load(by_folder=True).folders
    assert {name: len(rows) for name, rows in folders.items()} == {"Train": 9, "test": 4}


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("elsewhere/x", "no such file or folder; --data"),
        ("set/notes.txt", "no IDX files, CIFAR batches or class folders"),
        ("set/cifar-10-batches-py/data_batch_1", "download its binary version"),
        ("set/train-images-idx3-ubyte.gz", "training labels are missing"),
        ("set", "not an .npz archive"),
    ],
)
def test_unusable_data_is_explained(file, message):
    write(file, b"x")
    with pytest.raises(DataError, match=f"data.path: .*{message}"):
        load()
