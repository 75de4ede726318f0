"""Devices with a few photos: the head method, how far a model leans, and honest figures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edge_sdk import InputError, Phase
from edge_sdk.data.duplicates import duplicate_groups
from edge_sdk.data.examples import Examples, LocalSamples
from fedfit_core.support.evidence import is_beyond_noise, wilson_interval
from fedfit_export.inputs.images import thumbnail
from tests.support.images import accuracy, patterns, write_folder
from tests.support.server import eventually, fedfit

TEST = patterns(90, seed=9)


def test_a_device_with_one_class_learns_the_others_and_then_says_little(server, open_device):
    federation, reports = server.create(method="head"), []
    open_device(federation, state_dir="other").train(
        write_folder(Path("others"), 40, 1, (1, 2)), rounds=1
    )
    device = open_device(federation, on_round=reports.append)
    result = device.train(write_folder(Path("own"), 20, 2, (0,)), rounds=2)
    (onlooker := open_device(federation, state_dir="onlooker")).train(rounds=0)
    own, shared = (accuracy(one.predict, TEST[TEST.labels > 0]) for one in (device, onlooker))
    assert own > 0.7 * shared > 0.5
    assert [report.accepted for report in reports] == [True, True]
    assert reports[1].upload_bytes < 300 < reports[0].upload_bytes and not reports[1].download_bytes
    low, high = result.hold_out_interval
    assert low < result.hold_out_accuracy <= high and result.hold_out_images > 10
    shown = fedfit("versions", federation["name"], env=server.env).stdout
    assert f"of {result.hold_out_images} (" in shown


def test_a_device_that_follows_rests_until_it_has_a_batch(server, open_device, photos):
    federation = server.create(method="head")
    (device := open_device(federation)).start(photos)
    eventually(
        lambda: device.status.phase == Phase.WAITING and "new images" in device.status.detail
    )
    assert server.status(federation)["updates"] == 1
    first, *others = TEST[TEST.labels == 0][:4].pixels()
    device.add(first, "rows")
    eventually(lambda: device.status.waiting == {"rows": 1})
    assert server.status(federation)["updates"] == 1
    for pixels in others:
        device.add(pixels, "rows")
    eventually(lambda: server.status(federation)["rounds_completed"] == 2)
    server.request("PATCH", f"/v1/federations/{federation['name']}", json={"rounds": 3})
    assert device.wait(90).federation_finished


def test_with_no_lean_the_model_answers_as_the_shared_one(server, open_device):
    federation = server.create(method="head")
    open_device(federation, state_dir="other").train(write_folder(Path("all"), 30), rounds=1)
    own, beliefs = write_folder(Path("own"), 20, 2, (0,)), []
    grey = np.full((16, 16, 3), 110, np.uint8)
    for data, lean in ((None, 0.5), (own, 0), (own, 0.5), (own, 1)):
        with open_device(federation, lean=lean) as device:
            device.train(data, rounds=0)
            beliefs.append(device.predict(grey).probabilities[0])
    assert beliefs[1] == pytest.approx(beliefs[0], rel=1e-4)
    assert beliefs[1] != pytest.approx(beliefs[2]) and beliefs[2] < beliefs[3]


@pytest.mark.parametrize("lean", [-0.1, 2, "much", None, float("nan")])
def test_a_lean_out_of_range_is_refused(open_device, lean):
    with pytest.raises(InputError, match="lean must be a number from 0 to 1"):
        open_device(lean=lean)


def scenes(count, frames, rng):
    """Smooth pictures, each shaken by a pixel or two and with noise of its own in every frame."""
    for _ in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
        picture = np.asarray(coarse.resize((70, 70), Image.Resampling.BICUBIC))
        for top, left in rng.integers(0, 3, (frames, 2)):
            frame = picture[top : top + 64, left : left + 64] + rng.normal(0, 4, (64, 64, 3))
            yield frame.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("frames", [1, 5])
def test_a_bursts_frames_stay_on_one_side_and_count_once(frames):
    pixels = np.stack(list(scenes(40, frames, rng := np.random.default_rng(0))))
    examples = Examples.of(pixels, np.zeros(len(pixels), np.int64))
    checksums = rng.integers(2**32, size=len(pixels)).tolist()
    images = LocalSamples.split(examples, checksums, list(map(thumbnail, pixels)))
    held_out, training = (set(part.rows // frames) for part in (images.hold_out, images.training))
    assert held_out and not held_out & training
    assert images.labelled().group_weights().sum() == pytest.approx(40)


def test_photos_are_no_copies_just_because_their_class_stands_out():
    labels = np.arange(30) % 3
    pixels = np.random.default_rng(0).integers(0, 100, (30, 16, 16, 3), np.uint8)
    pixels += np.eye(3, dtype=np.uint8)[labels, None, None] * 150
    assert len(set(duplicate_groups(list(map(thumbnail, pixels)), labels))) == 30


def test_copies_of_the_photos_do_not_raise_the_count(server, open_device, photos):
    federation, counts = server.create(method="head"), []
    for copy in ("a", "b"):
        counts.append(open_device(federation, state_dir=copy).train(photos, rounds=1))
        for file in list(photos.glob("*/*.png")):
            shutil.copy(file, file.with_stem(f"{file.stem}-{copy}"))
    assert counts[1].hold_out_images <= counts[0].hold_out_images <= 60


def test_intervals_and_the_sign_test_give_their_textbook_values():
    assert wilson_interval(0.5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert wilson_interval(1, 12) == pytest.approx((0.7575, 1), abs=1e-4)
    lopsided = [(0, 0), (4, 0), (5, 0), (8, 2), (9, 1), (1, 9)]
    assert [is_beyond_noise(*one) for one in lopsided] == [False, False, True, False, True, False]


def test_no_correction_is_held_out():
    examples = patterns(64)
    thumbnails = list(map(thumbnail, examples.pixels()))
    plain, corrected = (
        LocalSamples.split(examples, range(64), thumbnails, (), added) for added in ((), range(32))
    )
    assert plain.hold_out.rows.min() < 32 <= corrected.hold_out.rows.min()
