"""A live federation moves to another network."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from edge_sdk import InputError
from fedfit_coordinator.store.paging import Window
from fedfit_core.formats.validation_set import ValidationSet
from tests.support.harness import ADMIN
from tests.support.images import accuracy, patterns, write_folder
from tests.support.server import fedfit, fedfit_json
from tests.support.taught import School, prepared
from tests.support.weights import write_teacher

TEST = patterns(90, seed=9)
OLD = {
    "a head on other pixels": {"old": {"method": "head", "image_size": 20, "settings": {}}},
    "gradients that have finished": {"old": {"rounds": 2, "settings": {"min_steps": 60}}},
    "the same CNN": {"teacher": False},
    "another teacher": {"image_size": 18},
}


@pytest.fixture
def school(request):
    made = School(**OLD[getattr(request, "param", "a head on other pixels")])
    with closing(made.database):
        made.run("laptop", write_folder(Path("two"), 32, labels=(0, 1)))
        made.run("pi", write_folder(Path("third"), 32, seed=1, labels=(1, 2)), share=1)
        made.run("laptop", "two", rounds=0)
        yield made


def answers(model):
    return [model.predict(one).probabilities for one in TEST.pixels()[:9]]


@pytest.mark.parametrize("school", OLD, indirect=True)
def test_the_old_model_serves_until_the_new_one_knows_every_class(school):
    old, shared = school.status().version, answers(school.download())
    with school.device("laptop") as device:
        personal = answers(device)
    school.upgrade()
    with pytest.raises(InputError, match="before the last upgrade"):
        school.coordinator.administration.roll_back(ADMIN, "f", old)
    for _ in range(6):
        assert school.run("laptop", "two").model.version == old
    assert "'checks'" in school.status().upgrade and answers(school.download()) == shared
    with school.device("laptop") as device, school.device("newcomer") as newcomer:
        assert answers(device) == [pytest.approx(one, abs=1e-4) for one in personal]
        assert newcomer.train(rounds=0).model.version == old
    assert school.run("pi", "third", share=1).model.version == school.status().version
    assert school.status().upgrade is None and school.status().devices == 3
    for name, data in (("laptop", "two"), ("newcomer", None)):
        with school.device(name) as device:
            assert device.train(data, rounds=0).model.has_teacher
            assert accuracy(device.predict, TEST) > 0.85
    assert school.download().info.image_shape == (16, 16, 3)


def test_a_worse_network_serves_only_once_an_admin_says_so(school):
    old = school.status().version
    school.upgrade(image_size=5, teacher=False, sizes=(1,))
    for name, data in (("laptop", "two"), ("pi", "third")):
        assert school.run(name, data).model.version == old
    assert "and the old" in school.status().upgrade
    school.coordinator.upgrades.finish(ADMIN, "f")
    assert school.run("laptop", "two", rounds=0).model.image_shape == (5, 5, 3)


@pytest.mark.parametrize("is_before", [True, False])
def test_a_photo_that_is_forgotten_meanwhile_leaves_the_old_model_too(school, is_before):
    checks = TEST[TEST.labels == 2]
    school.upgrade()
    if not is_before:
        school.coordinator.administration.set_paused(ADMIN, "f", True)
        school.run("pi", "third", rounds=0)
    assert accuracy(school.download().predict, checks) > 0.5
    shutil.rmtree("third/checks")
    with school.device("pi") as device:
        device.train("third", rounds=0)
        assert accuracy(device.predict, checks) == 0 == accuracy(school.download().predict, checks)
    assert school.scalar("SELECT count(*) FROM batches WHERE label = 2 AND state = 'live'") == 0


def test_added_images_and_the_validation_set_come_along(school):
    first, second = TEST.pixels()[:2]
    with school.device("laptop") as device:
        device.add(first, "checks"), device.add(second, "checks")
    images = ValidationSet(patterns(9, side=20).pixels(), TEST.labels[:9])
    school.coordinator.validating.replace_set(ADMIN, "f", images.encode())
    school.upgrade()
    with school.device("laptop") as device:
        assert device.train("two", rounds=1).images == 32 + 2
        device.add(first, "rows")
        device.remove(second)
        assert [one.label for one in device.added()] == ["rows"]
    while school.coordinator.validating.score_next():
        pass
    latest = school.coordinator.inspection.versions("f", Window()).items[0]
    assert [one.validation > 0.5 for one in latest.accuracy] == [True] * 4


def test_the_command(server):
    prepared()
    files = ("--weights", "cnn.safetensors", "--teacher-weights", write_teacher("teacher"))
    small = ("--classes", "rows,columns,checks", "--image-size", 16)
    token = fedfit_json("create", "live", *small, "--rounds", 1, env=server.env)["join_token"]
    fedfit("join", server.url, "--token", token, "--data", write_folder(Path("photos"), 24))
    said = fedfit("upgrade", "live", *files, *small[2:], env=server.env).stdout
    assert "old model serves" in said and "no longer has a last round" in said
    assert "waits for more images of 'rows'" in fedfit("status", "live", env=server.env).stdout
    assert (
        fedfit_json("join", server.url, "--rounds", 0, "--state", "new", "--token", token)[
            "version"
        ]
        == 1
    )
    assert fedfit_json("upgrade", "live", "--finish", env=server.env)["upgrade"] is None
    assert (
        "no network on trial"
        in fedfit("upgrade", "live", "--finish", env=server.env, check=False).stderr
    )
    fedfit("create", "private", *small, "--epsilon", 3, env=server.env)
    assert "sent once" in fedfit("upgrade", "private", *files, env=server.env, check=False).stderr
