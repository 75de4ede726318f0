import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_sdk import InputError
from fedfit.simulation.datasets import Dataset
from fedfit.simulation.scenario import Data, Split
from fedfit.simulation.splits import deal

LABELS = np.arange(6000) % 10
FOLDERS = {"Kitchen": np.arange(9), "hall": np.arange(9, 30)}
DATASET = Dataset(
    tuple("0123456789"), np.empty(0), LABELS, np.arange(5000), np.arange(5000, 6000), FOLDERS
)
SPLITS = [
    {"kind": "iid"},
    {"kind": "iid", "images": 100},
    {"kind": "dirichlet", "alpha": 0.1},
    {"kind": "dirichlet", "alpha": 0.01, "images": 250},
    {"kind": "shards"},
]


def shares(devices=20, seed=0, pool=False, names=None, **split):
    names = names or [str(number) for number in range(devices)]
    rng = np.random.default_rng(seed)
    return deal(DATASET, Data(path="", pool=pool), Split(**split), names, rng)


def mix(rows):
    return np.bincount(LABELS[rows], minlength=10) / len(rows)


@given(st.sampled_from(SPLITS), st.integers(1, 20), st.integers(0, 99), st.booleans())
def test_no_image_is_trained_on_twice_or_also_tested_on(split, devices, seed, pool):
    dealt = shares(devices, seed, pool, **split)
    training, test = (np.concatenate(rows) for rows in zip(*dealt, strict=True))
    assert len(set(training)) == len(training) and not set(training) & set(test)
    assert pool or training.max() < 5000 <= test.min()
    again = shares(devices, seed, pool, **split)
    assert np.array_equal(np.concatenate([share.training for share in again]), training)


def test_a_shard_device_has_two_labels_and_is_tested_on_all_their_images():
    for share in shares(10, kind="shards", shard_size=250):
        labels = set(LABELS[share.training])
        assert len(share.training) == 500 and len(labels) <= 2
        assert set(LABELS[share.test]) == labels and len(share.test) == 100 * len(labels)


@pytest.mark.parametrize("sizes", [{}, {"images": 100, "test_images": 60}])
def test_dirichlet_skews_training_and_test_images_alike(sizes):
    def commonest(alpha):
        dealt = shares(kind="dirichlet", alpha=alpha, **sizes)
        assert np.median([abs(mix(one.training) - mix(one.test)).max() for one in dealt]) < 0.12
        return np.mean([mix(share.training).max() for share in dealt])

    assert commonest(100) < 0.2 < 0.55 < commonest(0.1)


def test_every_fourth_file_of_a_folder_is_a_test_image():
    (kitchen,) = shares(pool=True, names=["kitchen"], kind="folder")
    assert (kitchen.test.tolist(), len(kitchen.training)) == ([3, 7], 7)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"images": 251}, r"split\.images: 20 devices would need 5,020 images"),
        ({"kind": "shards", "shard_size": 200}, r"split\.shard_size"),
        ({"kind": "dirichlet", "devices": 900}, r"split\.alpha"),
        ({"devices": 1001}, "too few images to train and test device '1000'"),
        ({"kind": "folder", "names": ["attic"]}, "no folder is named 'attic'; there are: Kitchen"),
    ],
)
def test_a_split_that_cannot_be_made_names_its_key(fields, message):
    with pytest.raises(InputError, match=message):
        shares(**fields)
