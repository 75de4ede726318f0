"""A backbone is fetched once, and a sample's features are computed once."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edge_sdk import FormatError
from edge_sdk.learning.features import one_by_one
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import BackboneFacts
from fedfit_export import corrections
from tests.support.damage import DAMAGES
from tests.support.images import CLASSES, patterns, write_folder
from tests.support.scripted import Stage

pytestmark = pytest.mark.usefixtures("state_here")

STORE, TEST = Path("fedfit-state/features.sqlite"), patterns(6, seed=9).pixels()


@pytest.fixture
def world():
    made = Stage("db", classes=CLASSES, image_size=16, method="head", sizes=[1, 1 / 16, 1 / 32])
    yield made
    made.database.close()


@pytest.fixture
def computed(monkeypatch):
    """The features of each forward pass."""
    found = []

    def noting(*arguments):
        network = one_by_one(*arguments)
        return lambda batch: found.extend(rows := network(batch)) or rows

    monkeypatch.setattr("edge_sdk.learners.backbones.one_by_one", noting)
    monkeypatch.setattr(
        "edge_sdk.personal.personalise.read_features", lambda *_, **__: pytest.fail()
    )
    return found


def test_a_new_photo_costs_one_pass_for_each_size_and_no_backbone_even_after_a_restart(
    world, computed
):
    photos = write_folder(Path("photos"), 30)
    with world.device() as device:
        device.train(photos, rounds=1)
    assert (len(computed), world.counts()["download_backbone"]) == (3 * 30, 3)
    write_folder(photos, 4, seed=4, labels=(1,))
    next(photos.glob("rows/0-*")).rename(photos / "checks/relabelled.png")
    reports = []
    with world.device(on_round=reports.append) as device:
        assert device.train(photos, rounds=1).images == 34 and reports[0].images >= 4
    assert (len(computed), world.counts()["download_backbone"]) == (3 * 34, 3)
    assert reports[0].download_bytes < 4 * world.spec.layout.parameters(reports[0].widths) / 8


def test_unlabelled_frames_are_run_once_too(world, computed):
    with world.device() as device:
        for pixels in patterns(9).pixels():
            device.add(pixels)
        device.train(rounds=0), device.refresh()
    assert len(computed) == 9


def test_a_correction_that_the_head_gets_right_is_not_run_again(world, monkeypatch):
    photos = write_folder(Path("photos"), 60)
    with world.device() as device:
        device.train(photos, rounds=1)
        sure = [
            one for one in patterns(30, seed=3).pixels() if device.predict(one).confidence > 0.9
        ]
        sure = [one for one in sure if device.predict(one).familiar]
        for pixels in sure:
            device.add(pixels, device.predict(pixels).label)
        device.refresh()
        monkeypatch.setattr(corrections._Reader, "features", lambda *_: pytest.fail())
        device.refresh()
    assert sure


def test_a_forgotten_photo_leaves_no_features_in_the_state_folder(world, computed):
    photos = write_folder(Path("photos"), 12)
    with world.device() as device:
        device.train(photos, rounds=1)
        computed.clear()
        device.add(TEST[0], "rows")
        device.train(photos, rounds=1)
        own = [one.tobytes() for one in computed]
        assert own and all(one in STORE.read_bytes() for one in own)
        device.remove(TEST[0])
    stored = [file.read_bytes() for file in STORE.parent.rglob("*") if file.is_file()]
    assert not any(one in content for one in own for content in stored)


def test_features_go_with_their_photos_even_if_the_cache_has_gone_first(world, computed):
    photos = write_folder(Path("photos"), 6)
    with world.device() as device:
        device.train(photos, rounds=1)
        for folder in (*photos.iterdir(), STORE.parent / "image-cache"):
            shutil.rmtree(folder)
        device.refresh()
    assert computed and not any(one.tobytes() in STORE.read_bytes() for one in computed)


def flip_bits_of_features(file):
    content = np.frombuffer(file.read_bytes(), np.uint8).copy()
    content[-4000::50] ^= 0x40
    file.write_bytes(content.tobytes())


@pytest.mark.parametrize("damage", [*DAMAGES.values(), flip_bits_of_features])
def test_damaged_features_and_backbones_change_no_answer(world, damage):
    photos = write_folder(Path("photos"), 12)
    with world.device() as device:
        device.train(photos, rounds=1)
        before = device.predict(TEST[0])
        backbones = [one.file for one in device._state.saved.backbones.values()]
    for file in (STORE, *(STORE.parent / "blobs" / name for name in backbones)):
        damage(file)
        with world.device() as device:
            device.train(photos, rounds=0)
            assert device.predict(TEST[0]) == before


def test_a_backbone_that_came_damaged_is_refused(world):
    def swap(ask):
        payload, facts = wire.decode(ask())
        next(iter(payload.arrays.values())).flat[0] += 1
        return wire.encode(payload, BackboneFacts(**facts))

    world.faults["download_backbone"] = swap
    with world.device() as device, pytest.raises(FormatError, match="a damaged backbone"):
        device.train(rounds=0)
