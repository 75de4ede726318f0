from dataclasses import replace

import numpy as np
import pytest
import torch

from edge_sdk.data.examples import UNLABELLED, Examples, LocalSamples
from edge_sdk.engines.torch.network import Network
from edge_sdk.personal import head
from edge_sdk.personal.candidates import Material, candidates
from edge_sdk.personal.personalise import personalise
from edge_sdk.personal.plan import PersonalRequest, Served, ServingLimits, ServingPlan, Size
from edge_sdk.personal.pruning import prune_with_repair, rank_channels, with_local_statistics
from fedfit_coordinator.methods import server_half
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import ModelFacts
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import is_inside, slice_model
from fedfit_export import Predictor, int8
from fedfit_export.graph import read_intermediates
from fedfit_export.metadata import Provenance
from tests.support.images import accuracy, patterns
from tests.support.learning import trained_federation
from tests.support.models import ALL, random_images, random_model

TEST = patterns(150, seed=9)
BELOW_THE_LADDER = {"conv1": 4, "conv2": 4, "conv3": 8, "conv4": 8}


def split(examples):
    return LocalSamples(examples[len(examples) // 5 :], examples[: len(examples) // 5])


def run(images, widths=None, int8_widths=None, current=None, trained=True):
    spec, state = trained_federation()
    server = server_half(spec)
    served = server.serve(state if trained else server.initial_state(), spec.ladder[2])
    plan = ServingPlan(
        limits=ServingLimits(threads=1, rung=0),
        float32=Size(widths=widths or spec.ladder[2]),
        int8=Size(widths=int8_widths) if int8_widths else None,
    )
    facts = ModelFacts(version=4, trained=trained)
    return personalise(
        PersonalRequest(spec, Served(wire.encode(served, facts)), None, images, plan, current)
    )


def score(result, examples=TEST):
    return accuracy(Predictor(result.replacement).predict, examples)


def logits(model, examples):
    return np.concatenate(
        [values[0] for values in read_intermediates(model, ["head"], examples, 1)]
    )


@pytest.mark.parametrize("width", [6, 500], ids=["more images than features", "fewer"])
def test_the_heads_correction_is_the_penalised_optimum(width):
    rng = np.random.default_rng(0)
    features, base = (
        rng.normal(3, 2, (200, width)).astype("f4"),
        rng.normal(size=(200, 3)).astype("f4"),
    )
    labels = features[:, :3].argmax(axis=1)
    weight, bias = head.fit_correction(features, base, labels)
    scores = np.exp(base + features @ weight.T + bias)
    errors = scores / scores.sum(axis=1, keepdims=True) - np.eye(3)[labels]
    centred = features - features.mean(axis=0)
    gradient = errors.T @ centred + head.PENALTY * centred.var() * weight
    np.testing.assert_allclose(gradient, 0, atol=0.05)
    assert np.mean(scores.argmax(axis=1) == labels) > np.mean(base.argmax(axis=1) == labels) + 0.3


def test_the_head_adapts_to_what_the_labels_mean_on_this_device():
    def swapped(examples):
        return replace(examples, labels=np.array([1, 0, 2])[examples.labels])

    assert score(run(split(swapped(patterns(400)))), swapped(TEST)) > 0.8


@pytest.mark.parametrize(
    "examples",
    [patterns(1), patterns(5), patterns(300, labels=(0,)), patterns(300, labels=(0, 1))],
    ids=["one image", "five images", "one class", "an unseen class"],
)
def test_odd_data_still_gives_a_model_that_knows_every_class(examples):
    result = run(split(examples))
    assert result.info.personalised
    for label in range(3):
        assert score(result, TEST[TEST.labels == label]) > 0.8


@pytest.mark.parametrize(
    ("has_trained", "lean", "lift"), [(True, 0.5, 0.4), (False, 0.5, 0), (True, 0, 0), (True, 1, 0)]
)
def test_a_device_that_trained_gives_up_its_home_advantage(has_trained, lean, lift):
    spec, state = trained_federation()
    served = server_half(spec).serve(state, spec.ladder[2])
    served = wire.encode(served, ModelFacts(version=4, trained=True))
    plan = ServingPlan(limits=ServingLimits(threads=1, rung=0), float32=Size(widths=spec.ladder[2]))
    images = split(patterns(20, labels=(0, 1)))

    def leads(advantage):
        own = spec.model_copy(update={"settings": spec.settings | {"home_advantage": advantage}})
        request = PersonalRequest(
            own, Served(served), None, images, plan, None, None, lean, has_trained
        )
        chances = Predictor(personalise(request).replacement).probabilities(TEST[:4].pixels())
        return np.log(chances / chances[:, :1])

    assert leads(0.4) - leads(0) == pytest.approx(np.tile([0, 0, lift], (4, 1)), abs=1e-3)


def test_without_images_the_shared_model_is_served():
    result = run(None)
    assert (result.info.personalised, result.hold_out_accuracy, result.info.version) == (
        False,
        None,
        4,
    )
    assert score(result) > 0.9


def test_without_labels_a_device_still_prunes_on_its_images():
    examples = patterns(150)
    result = run(
        split(replace(examples, labels=examples.labels * 0 + UNLABELLED)), BELOW_THE_LADDER
    )
    assert (result.info.repaired, result.info.personalised) == (True, False)
    assert result.info.widths == BELOW_THE_LADDER and result.hold_out_accuracy is None
    assert score(result) > 0.8


def test_a_cut_between_rungs_keeps_to_its_limit():
    between = {"conv1": 12, "conv2": 24, "conv3": 48, "conv4": 56}
    result = run(split(patterns(150)), between)
    assert is_inside(result.info.widths, between) and score(result) > 0.9


def test_a_new_model_replaces_the_current_one_unless_it_is_worse_beyond_noise():
    images = split(patterns(150))
    good = run(images).replacement
    scrambled = replace(images.training, labels=(images.training.labels + 1) % 3)
    worse = run(replace(images, training=scrambled), current=good)
    assert worse.replacement is None
    handful = replace(images, training=scrambled, hold_out=images.hold_out[:4])
    assert run(handful, current=good).replacement is not None
    assert run(images, current=good).replacement is not None


def test_a_run_without_images_keeps_the_personal_model():
    assert run(None, current=run(split(patterns(50))).replacement).replacement is None


def test_a_model_over_a_new_budget_goes_however_good_it_is():
    images = split(patterns(150))
    result = run(images, dict.fromkeys(BELOW_THE_LADDER, 4), current=run(images).replacement)
    assert set(result.info.widths.values()) == {4}


def test_an_untrained_model_says_so_and_gives_way_to_a_trained_one():
    untrained = run(split(patterns(150)), trained=False)
    assert not untrained.info.trained
    assert run(None, current=untrained.replacement).info.trained


def test_int8_is_kept_when_it_lets_a_better_model_fit():
    spec, _ = trained_federation()
    result = run(split(patterns(150)), dict.fromkeys(BELOW_THE_LADDER, 1), spec.ladder[2])
    assert (result.info.precision, result.info.widths) == ("int8", spec.ladder[2])
    assert score(result) > 0.9


def test_int8_is_dropped_when_it_loses_more_than_a_point(monkeypatch):
    spec, state = trained_federation()
    source, images = slice_model(Model(spec.blueprint, state.weights), spec.ladder[2]), patterns(60)
    provenance = Provenance(classes=spec.classes)
    material = Material(source, provenance, None, images, images)
    plan = ServingPlan(
        limits=ServingLimits(threads=1, rung=0),
        float32=Size(widths=spec.ladder[5]),
        int8=Size(widths=spec.ladder[2]),
    )

    def precisions():
        return {Predictor(one.file).info.precision for one in candidates(spec, material, plan)}

    assert precisions() == {"float32", "int8"}
    # Ranges a thousand times too wide leave no resolution.
    real = int8._value_ranges
    monkeypatch.setattr(
        int8,
        "_value_ranges",
        lambda *args: {k: (v[0] * 1000, v[1] * 1000) for k, v in real(*args).items()},
    )
    assert precisions() == {"float32"}


def test_the_greedy_choice_skips_a_channel_that_a_kept_one_explains():
    # Channels 0 and 1 are the strongest, but copies of each other.
    moment = np.array([[4, 4, 0], [4, 4, 0], [0, 0, 1]]) + 1e-6 * np.eye(3)
    assert sorted(rank_channels([moment], [np.ones(3)], 2)) in ([0, 2], [1, 2])
    assert rank_channels([np.eye(3)], [np.array([1.0, 5.0, 2.0])], 2) == [1, 2]


@pytest.mark.parametrize("name", ALL)
def test_repair_loses_nothing_when_half_of_the_channels_are_copies(name):
    whole = fold(random_model(ALL[name]))
    halves = {group: width // 2 for group, width in whole.layout.widths.items()}
    doubled = slice_model(whole, {group: [*range(half)] * 2 for group, half in halves.items()})
    images = Examples.of(random_images(whole.blueprint, 200), np.zeros(200, np.int64))
    expected = logits(doubled, images)
    repaired = prune_with_repair(doubled, halves, images, threads=1)
    assert repaired.layout.widths == halves
    error = np.abs(logits(repaired, images) - expected).mean()
    assert error < 0.05 * np.abs(logits(slice_model(doubled, halves), images) - expected).mean()


def test_a_few_labels_among_many_images_do_not_decide_alone():
    examples = patterns(300)
    labels = np.where(np.arange(300) % 100 == 0, examples.labels, UNLABELLED)
    result = run(split(replace(examples, labels=labels)), BELOW_THE_LADDER)
    assert result.hold_out_images <= 3 and result.info.repaired and score(result) > 0.8


def test_local_statistics_are_those_that_torch_sees_in_one_batch():
    model = random_model(ALL["batch_norm"])
    pixels = random_images(model.blueprint, 50)
    calibrated = with_local_statistics(model, Examples.of(pixels, np.zeros(50, np.int64)), 1)
    expected = Network(model).train()(torch.from_numpy(pixels)).detach().numpy()
    actual = Network(calibrated).eval()(torch.from_numpy(pixels)).detach().numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
