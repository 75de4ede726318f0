"""Real devices whose classes change, that are corrected, and that forget."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edge_sdk import DataError, Predictor
from fedfit import Admin
from tests.support.images import CLASSES, accuracy, patterns, write_folder
from tests.support.server import ADMIN_TOKEN, RunningCoordinator, eventually, fedfit, fedfit_json

pytestmark = pytest.mark.usefixtures("state_here")

TEST = patterns(90, seed=9)


@pytest.fixture
def nowhere():
    """A port that is held, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def admin(server):
    return Admin(server.url, token=ADMIN_TOKEN)


def files_with(pixels):
    def has_it(file):
        if file.suffix == ".png":
            with Image.open(file) as image:
                return np.array_equal(image, pixels)
        return pixels.tobytes() in file.read_bytes()

    return [file for file in Path("fedfit-state").rglob("*") if file.is_file() and has_it(file)]


def test_running_devices_follow_a_new_class_a_new_name_and_a_removal(server, admin, open_device):
    created = server.create(method="head", classes=CLASSES[:2], sizes=[])
    name, photos = created["name"], write_folder(Path("photos"), 20, labels=(0, 1))
    (teacher := open_device(created, state_dir="teacher", macs_fraction=1)).start(photos)
    teacher.add(TEST.pixels()[0], "rows")
    (pupil := open_device(created, state_dir="pupil", macs_fraction=1)).start(
        write_folder(Path("own"), 8, 1, (1,))
    )
    eventually(lambda: pupil.status.rounds_trained and teacher.status.rounds_trained)
    admin.change_classes(name, add=["checks"])
    eventually(lambda: "checks" in pupil.status.model.classes)
    assert accuracy(pupil.predict, TEST[TEST.labels == 2]) == 0
    for pixels in patterns(10, 2, (2,)).pixels():
        teacher.add(pixels, "checks")
    eventually(lambda: accuracy(pupil.predict, TEST[TEST.labels == 2]) > 0.6)

    teacher.stop(), pupil.stop()
    flags = ("--rename", "rows=lines", "--remove", "columns")
    assert "add --yes" in fedfit("classes", name, *flags, env=server.env, check=False).stderr
    assert fedfit_json("classes", name, *flags, "--yes", env=server.env)["classes"] == [
        "lines",
        "checks",
    ]
    result = teacher.train(photos, rounds=1)
    assert result.images == 21 and "10 images of classes" in result.skipped[0]
    assert [label for _, label in teacher.added()] == ["lines"] + 10 * ["checks"]
    with pytest.raises(DataError, match="removed the class 'columns'"):
        teacher.add(TEST.pixels()[1], "columns")
    scored = fedfit_json("evaluate", teacher.export("model.onnx"), photos)
    assert (
        scored["per_class"]["lines"] == {"images": 10, "accuracy": 1}
        and len(admin.devices(name)) == 2
    )


def test_labels_keep_their_class_when_a_backup_undoes_a_change(tmp_path, open_device):
    with RunningCoordinator(tmp_path) as server:
        created, admin = server.create(method="head"), Admin(server.url, token=ADMIN_TOKEN)
        device, name = open_device(created, url=server.url), created["name"]
        device.train((TEST.pixels()[:9], TEST.labels[:9]), rounds=1)
        fedfit("backup", "saved.db", "--db", server.location)
        admin.change_classes(name, add=["dots"], rename={"rows": "lines"})
        device.add(TEST.pixels()[10], "dots"), device.add(TEST.pixels()[11], "lines")
        assert device.train(rounds=1).images == 2
        server.kill()
        server.location = f"sqlite:///{tmp_path}/saved.db"
        server.start()
        admin.change_classes(name, add=["waves"])
        result = device.train(rounds=1)
    assert result.model.classes == (*CLASSES, "waves") and result.images == 1
    assert [label for _, label in device.added()] == ["dots", "rows"]


@pytest.mark.parametrize("method", ["head", "fedfit"])
def test_a_correction_holds_when_finished_offline_and_after_a_restart(
    server, open_device, photos, nowhere, method
):
    device = open_device(server.create(method=method, rounds=2))
    device.start(photos)
    device.wait(200)
    first, second, *_ = TEST.pixels()[TEST.labels == 0]
    before = accuracy(device.predict, rest := TEST[6:])
    device.add(first, "checks")
    eventually(lambda: device.predict(first).label == "checks")
    device.close()
    (device := open_device(url=nowhere)).start(photos)
    device.pause()
    device.add(second, "columns")
    eventually(lambda: device.predict(second).label == "columns")
    device.refresh()
    assert [device.predict(one).label for one in (first, second)] == ["checks", "columns"]
    assert accuracy(device.predict, rest) >= before - 0.05
    assert (device.predict(first).familiar is None) == (method == "fedfit")
    device.remove(device.added()[0].image)
    assert device.predict(first).label == "rows" and not files_with(first) and files_with(second)
    with pytest.raises(DataError, match="was not added"):
        device.remove(first)

    deleted = next(photos.rglob("*.png"))
    with Image.open(deleted) as image:
        pixels = np.asarray(image)
    assert files_with(pixels)
    deleted.unlink()
    eventually(lambda: not holds(pixels))
    assert device.status.error is None


def holds(pixels):
    try:
        return files_with(pixels)
    except FileNotFoundError:
        return True


def test_the_shared_head_forgets_a_photo_exactly_and_a_whole_device_too(
    server, admin, open_device, photos
):
    name, device = (created := server.create(method="head"))["name"], open_device(created)

    def shared():
        return Predictor(admin.download(name, "shared.onnx")).probabilities(TEST.pixels())

    device.train(photos, rounds=1)
    before = shared()
    for photo in TEST[TEST.labels == 2][:4].pixels():
        device.add(photo, "checks")
    device.train(photos, rounds=1)
    assert not np.array_equal(shared(), before)
    device.remove(photo)
    assert np.array_equal(shared(), before)
    for folder in photos.iterdir():
        shutil.rmtree(folder)
    device.start(photos)
    eventually(lambda: not Predictor(admin.download(name, "shared.onnx")).info.trained)
    assert not any(map(holds, patterns(60).pixels()))


def test_data_from_python_keeps_its_classes_in_another_federation(server, open_device):
    data = patterns(60).pixels(), np.array(CLASSES)[patterns(60).labels]
    with open_device(server.create(method="head")) as device:
        device.train(data, rounds=0)
    other = server.create(method="head", classes=CLASSES[::-1])
    open_device(other, state_dir="other").train(data, rounds=1)
    (device := open_device(other, lean=1)).rejoin()
    device.refresh()
    assert accuracy(device.predict, TEST) > 0.6


def test_without_a_run_a_new_class_is_taught_and_the_last_image_withdrawn(
    server, admin, open_device
):
    name, device = (created := server.create(method="head"))["name"], open_device(created)
    first, second = TEST.pixels()[:2]
    device.add(first, "rows")
    device.train(rounds=1)
    admin.change_classes(name, add=["dots"])
    device.add(second, "dots")
    device.refresh()
    assert device.predict(second).label == "dots"
    device.remove(first), device.remove(second)
    assert not Predictor(admin.download(name, "shared.onnx")).info.trained


def test_a_run_without_the_data_does_not_hide_a_deleted_photo(server, open_device, photos):
    device = open_device(server.create(method="head"))
    device.train(photos, rounds=1), device.train(rounds=0)
    assert device.status.model.personalised
    for folder in photos.iterdir():
        shutil.rmtree(folder)
    device.refresh()
    assert not device.status.model.personalised
