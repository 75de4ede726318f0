import unicodedata

import pytest

from fedfit_core.creation import NewFederation
from fedfit_core.support.classes import ClassIndex
from fedfit_core.support.errors import DataError, InputError
from fedfit_core.support.records import validating
from tests.support.models import CNN


def spec_for(**fields):
    with validating("request"):
        return NewFederation.model_validate({"name": "f", "classes": ["a", "b"]} | fields).to_spec()


def test_defaults_are_written_into_the_spec():
    spec = spec_for(settings={"flips": True}, classes=[" cat ", "dog"])
    assert spec.classes == ("cat", "dog")
    assert (spec.settings["flips"], spec.settings["server_momentum"]) == (True, 0.7)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../x"}, "name: use letters"),
        ({"classes": ["a"]}, "classes: .*at least 2"),
        ({"classes": ["Cat", "cat "]}, "'Cat' and 'cat' are the same"),
        ({"classes": ["a", "b\0"]}, "control characters"),
        ({"model": "vit"}, "unknown model 'vit'.*cnn"),
        ({"method": "magic"}, "unknown method 'magic'.*fedfit"),
        ({"settings": {"epoch": 2}}, "unknown setting 'epoch'.*epochs"),
        ({"settings": {"learning_rate": -1}}, "learning_rate"),
        ({"image_size": 4}, "larger image size"),
        ({"quorum": 3, "updates_per_round": 2}, "quorum"),
        ({"blueprint": CNN}, "3 outputs for 2 classes"),
        ({"round": 5}, "round: unknown key"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(InputError, match=message):
        spec_for(**fields)


def test_class_names_match_whatever_their_case_spaces_or_unicode_form():
    index = ClassIndex(["tea", "Café"])
    assert index(" CAFÉ ") == index(unicodedata.normalize("NFD", "café")) == index(1) == 1


def test_an_unknown_class_is_named_with_the_nearest():
    with pytest.raises(DataError, match=r"unknown class 'dogs'.*'dog'"):
        ClassIndex(["cat", "dog"])("dogs")
    with pytest.raises(DataError, match=r"label 2 is outside the classes 0\.\.1"):
        ClassIndex(["cat", "dog"])(2)
