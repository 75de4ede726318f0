"""What every kind of input has to do."""

import numpy as np
import pytest

from fedfit_core.creation import NewFederation
from fedfit_core.model.signals import KINDS
from fedfit_export.inputs import MODALITIES, modality_of
from tests.support.images import patterns
from tests.support.signals import movement, word

CASES = {
    "image": ({"image_size": (12, 20)}, lambda seed: patterns(1, seed).pixels()[0]),
    "sound": ({}, lambda seed: word("rising", seed)),
    "motion": ({"channels": 6}, lambda seed: movement("walking", seed)),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def spec_for(kind, **fields):
    return NewFederation(
        name="f", classes=["a", "b"], input=kind, **CASES[kind][0] | fields
    ).to_spec()


def modality_and_examples(kind, seed=0):
    modality = modality_of(spec_for(kind).blueprint.image)
    return modality, np.stack(list(modality.examples(CASES[kind][1](seed))))


@each_kind
def test_what_it_stores_comes_back_exactly(kind):
    modality, examples = modality_and_examples(kind)
    assert type(modality) is MODALITIES[kind]
    assert (examples.shape[1:], examples.dtype) == (modality.shape, modality.dtype)
    _, content = modality.encode(examples)
    assert np.array_equal(list(modality.examples(content)), examples)


@each_kind
def test_a_variant_is_another_sample_of_the_same_form_and_either_can_be_shown(kind):
    modality, (sample, *_) = modality_and_examples(kind)
    variant = modality.variant(sample, np.random.default_rng(0))
    assert (variant.shape, variant.dtype) == (sample.shape, sample.dtype)
    one, other = map(modality.picture, (sample, variant))
    assert (one.dtype, one.ndim) == (np.uint8, 3) and not np.array_equal(one, other)


@each_kind
def test_one_files_examples_share_a_thumbnail_that_another_file_lacks(kind):
    def thumbnails(seed):
        modality, examples = modality_and_examples(kind, seed)
        labelled = ((one, 0) for one in examples)
        return {mark for *_, mark in modality.with_thumbnails(labelled, from_one_file=True)}

    assert len(thumbnails(0)) == 1 and thumbnails(0) != thumbnails(1)


def test_a_csv_file_is_a_sample_only_of_motion_and_never_if_it_is_a_note():
    names = ("walk.CSV", "notes.txt", "clip.wav", "labels.json")
    taken = {kind: list(filter(one.may_be_sample, names)) for kind, one in MODALITIES.items()}
    assert taken == {
        "image": ["clip.wav"],
        "sound": ["clip.wav"],
        "motion": ["walk.CSV", "clip.wav"],
    }


def test_a_kind_brings_its_defaults_to_each_method_that_has_the_setting():
    image, sound, motion = (spec_for(kind).settings for kind in KINDS)
    assert [one["shift"] for one in (image, sound, motion)] == [1 / 16, 0.2, 0.05]
    assert [one["label_smoothing"] for one in (image, sound, motion)] == [0.1, 0.3, 0.1]
    plain = spec_for("sound", method="fedavg", settings={"fine_tuning_steps": 3}).settings
    assert (plain["shift"], plain["fine_tuning_steps"]) == (0.2, 3)
    assert "label_smoothing" not in plain
