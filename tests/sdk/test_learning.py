from dataclasses import replace

import numpy as np
import pytest
import torch

from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.network import Network
from edge_sdk.engines.torch.trainer import fit, orthogonalised
from edge_sdk.learning.fit import FitConfig
from edge_sdk.learning.loop import pace, training_batches
from edge_sdk.methods import device_half
from edge_sdk.worker.link import Link
from fedfit_coordinator.methods import server_half
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import slice_model
from fedfit_export.inputs import ImageModality, modality_of
from tests.support.images import patterns
from tests.support.learning import federate, spec_for, task, trained_federation
from tests.support.models import CNN, PLAIN, random_model


def accuracy_of(model, examples):
    logits = Network(model).eval()(torch.from_numpy(examples.pixels()))
    return np.mean(logits.argmax(1).numpy() == examples.labels)


@pytest.mark.parametrize("rung", range(6))
def test_every_size_learns_all_classes_from_skewed_devices(rung):
    spec, state = trained_federation()
    model = slice_model(Model(spec.blueprint, state.weights), spec.ladder[rung])
    assert accuracy_of(model, patterns(150, seed=9)) > 0.9


@pytest.mark.parametrize("name", ["residual", "concat", "flatten"])
def test_other_topologies_learn_across_sizes(name):
    spec = spec_for(blueprint=PLAIN[name])
    fleet = [(0, patterns(200, 1, side=8)), (1, patterns(200, 2, side=8))]
    state = federate(spec, fleet, rounds=10, steps=20)
    for widths in spec.ladder[:2]:
        model = slice_model(Model(spec.blueprint, state.weights), widths)
        assert accuracy_of(model, patterns(150, seed=9, side=8)) > 0.8


def test_batch_norm_statistics_get_no_server_momentum():
    spec = spec_for(blueprint=PLAIN["batch_norm"])
    state = federate(spec, [(0, patterns(64, side=8))], rounds=3)
    assert "absorbed.gain" in state.extras and "absorbed.variance" not in state.extras
    assert (state.weights["absorbed.variance"] > 0).all() and state.weights["absorbed.mean"].any()


def test_a_round_repeats_exactly():
    one, other = (federate(spec_for(), [(3, patterns(40))], rounds=2, steps=3) for _ in range(2))
    np.testing.assert_equal(one.weights, other.weights)


def test_the_trainer_takes_the_steps_that_torchs_own_optimiser_does():
    settings, examples = TrainingSettings(), patterns(40)
    ours, theirs = Network(random_model(CNN)), Network(random_model(CNN))
    fit(ours, FitConfig(task(), None, None, examples, 3, Link()), settings)
    optimiser = torch.optim.SGD(theirs.parameters(), momentum=0.9, weight_decay=5e-4)
    rng = np.random.default_rng(task().seed)
    batches = training_batches(examples, settings, rng, modality_of(CNN.image))
    for step in range(3):
        images, labels = map(torch.from_numpy, next(batches))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(theirs(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2)
        optimiser.param_groups[0]["lr"] = 0.05 * pace(settings, task(), step / 3)
        optimiser.step()
    torch.testing.assert_close(ours.arrays(), theirs.arrays())


def test_training_stops_short_when_its_time_is_up():
    class TickingLink(Link):
        seconds = 0

        def checkpoint(self):
            self.seconds += 1

        def now(self):
            return self.seconds

    work = FitConfig(task(), None, None, patterns(8), 50, TickingLink(), finish_by=10)
    assert 5 <= fit(Network(random_model(CNN)), work, TrainingSettings()).steps < 10


@pytest.mark.parametrize(
    ("schedule", "last_round", "expected"),
    [
        ("cosine", 20, {1: 1, 11: 0.5}),
        ("plateau", 20, {1: 1, 11: 1, 16: 0.5, 20: 0.1}),
        ("plateau", None, {1: 1, 16: 0.5, 10**6: 0.1}),
        ("constant", 20, {20: 1}),
    ],
)
def test_the_schedules(schedule, last_round, expected):
    settings = TrainingSettings(schedule=schedule)
    paces = {number: pace(settings, task(number, last_round), 0) for number in expected}
    assert paces == pytest.approx(expected)


def test_orthogonalising_is_gram_schmidt_from_the_first_row_down():
    rows = orthogonalised(torch.tensor([[3.0, 0, 0, 0], [4, 4, 0, 0], [0, 0, 5, 0]]))
    torch.testing.assert_close(rows, torch.eye(3, 4), atol=0.03, rtol=0)
    assert not orthogonalised(torch.zeros(200, 9)).any()


def test_a_layer_with_more_filters_than_inputs_moves_them_all():
    rows = torch.randn(32, 9, generator=torch.Generator().manual_seed(0))
    assert orthogonalised(rows - rows.mean(1, keepdim=True)).norm(dim=1).min() > 0.3


def test_an_orthogonal_step_is_the_given_share_of_the_filters_norm():
    before = random_model(CNN)
    work = FitConfig(task(), None, None, patterns(40), 1, Link())
    fit(network := Network(before), work, TrainingSettings(), filter_rate=0.03)
    for name in ("conv1.weight", "conv4.weight"):
        step = network.arrays()[name] - before.weights[name]
        share = np.linalg.norm(step) / np.linalg.norm(before.weights[name])
        assert share == pytest.approx(0.03, rel=1e-4)


@pytest.mark.parametrize(("steps", "full_steps"), [(16, 16), (32, 32), (64, 32)])
def test_a_long_round_moves_filters_no_further_than_32_steps_do(steps, full_steps):
    # One batch and tiny rates, so that all steps point the same way.
    rates = {"filter_rate": 1e-5, "learning_rate": 1e-9, "schedule": "constant"}
    spec = spec_for(settings=rates | {"shift": 0})
    server = server_half(spec)
    offer = server.serve(server.initial_state(), spec.ladder[-1])
    work = FitConfig(task(), offer, None, patterns(32), steps, Link())
    change = device_half(spec).train(work).update.arrays["conv2.weight"]
    share = np.linalg.norm(change) / np.linalg.norm(offer.arrays["conv2.weight"])
    assert share == pytest.approx(1e-5 * full_steps, rel=0.05)


def test_filters_keep_their_norm_however_long_a_federation_runs():
    spec = spec_for()
    first = server_half(spec).initial_state().weights["conv2.weight"]
    last = federate(spec, [(4, patterns(40))], rounds=5, steps=4).weights["conv2.weight"]
    assert np.linalg.norm(last) == pytest.approx(np.linalg.norm(first), rel=1e-5)
    assert np.linalg.norm(last - first) > 0.05 * np.linalg.norm(first)
    np.testing.assert_array_equal(last[-1], first[-1])


def test_images_are_mirrored_only_where_the_federation_allows_it():
    left_lit = np.zeros((32, 16, 16, 3), np.uint8)
    left_lit[:, :, :8] = 255
    examples = Examples.of(left_lit, np.zeros(32, np.int64))
    for flips, corners in ((False, {255}), (True, {0, 255})):
        batches = training_batches(
            examples,
            TrainingSettings(flips=flips),
            np.random.default_rng(0),
            ImageModality((16, 16, 3)),
        )
        assert set(next(batches)[0][:, 0, 0, 0]) == corners


def test_the_personal_prior_is_smoothed_and_never_rules_a_class_out():
    offset = device_half(spec_for()).logit_offset
    np.testing.assert_allclose(
        np.exp(offset(patterns(6, labels=(0, 0, 1)))), [1, 3 / 5, 1 / 5], 1e-6
    )
    assert offset(patterns(300, labels=(1,))).tolist() == [-2, 0, -2]


def test_a_small_one_class_device_left_alone_does_not_undo_the_federation():
    spec, state = trained_federation()
    later = federate(spec, [(2, patterns(8, labels=(1,)))], rounds=5, steps=16, state=state)
    model = slice_model(Model(spec.blueprint, later.weights), spec.ladder[2])
    assert accuracy_of(model, patterns(150, seed=9)) > 0.9


def test_devices_with_one_class_each_teach_the_shared_model_all_of_them():
    spec = spec_for()
    state = federate(spec, [(3, patterns(80, label, (label,))) for label in range(3)], 8, 16)
    model = slice_model(Model(spec.blueprint, state.weights), spec.ladder[3])
    assert accuracy_of(model, patterns(150, seed=9)) > 0.9


def test_logits_stay_moderate_on_a_few_easy_images():
    spec, examples = spec_for(), patterns(30)
    state = federate(spec, [(2, examples)], rounds=8, steps=16)
    model = slice_model(Model(spec.blueprint, state.weights), spec.ladder[2])
    assert Network(model).eval()(torch.from_numpy(examples.pixels())).abs().max() < 10


def test_the_local_baseline_uploads_no_tensor_and_builds_on_its_own_model():
    spec = spec_for(method="local")
    server, device = server_half(spec), device_half(spec)
    offer = server.serve(server.initial_state(), spec.ladder[3])
    work = FitConfig(task(), offer, None, patterns(100), 30, Link())
    first = device.train(work)
    second = device.train(replace(work, memory=first.memory))
    assert first.update.arrays == {}
    assert second.metrics.loss < first.metrics.loss / 2
