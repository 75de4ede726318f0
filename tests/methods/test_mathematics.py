"""Each method's own rules, on numbers that can be checked by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from edge_sdk.engines.torch.network import Network
from edge_sdk.learning.fit import FitConfig
from edge_sdk.methods import device_half
from edge_sdk.methods.attending import fold_gates
from edge_sdk.methods.lgmix import spread_ratio
from edge_sdk.methods.spafl import importance_step, living_units
from edge_sdk.methods.subfedavg import Cut
from edge_sdk.methods.torch.probing import probe
from edge_sdk.methods.torch.thresholds import ThresholdGate, sparsity_penalty
from edge_sdk.worker.link import Link
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store.records import Update
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import slice_model, top_channels, widths_of
from fedfit_core.support.errors import InputError
from tests.support.images import patterns
from tests.support.learning import federate, spec_for, task
from tests.support.models import (
    PLAIN,
    blueprint,
    conv,
    node,
    pooled_head,
    random_images,
    random_model,
)
from tests.support.protocol import constant_changes

RNG = np.random.default_rng(0)


def update(payload, images=1):
    sent = wire.decode(wire.encode(payload))[0]
    return Update(sent, UpdateReport(images=images, steps=1, loss=0, seconds=0))


def logits(model):
    return Network(model).eval()(torch.from_numpy(random_images(model.blueprint)))


def run_rounds(spec, fleet, rounds, rung=3):
    """Returns the server's state, and each device's last outcome."""
    server, device = server_half(spec), device_half(spec)
    state, outcomes = server.initial_state(), [None] * len(fleet)
    for number in range(1, rounds + 1):
        for index, (examples, last) in enumerate(zip(fleet, outcomes, strict=True)):
            offer = server.offer(state, spec.ladder[rung], last and last.update.selection, RNG)
            work = FitConfig(
                task(number, rung=rung), offer, last and last.memory, examples, 6, Link()
            )
            outcomes[index] = device.train(work)
        state = server.aggregate(state, [update(outcome.update) for outcome in outcomes])
    return state, outcomes


def test_spafl_gradients():
    stored = np.float32([[0.3, -0.1, 0.2], [0.1, 0.1, 0.1], [9, 9, 9]])
    # Unit 2 is absent, and so is each row's last input. Mean sizes are 0.2 and 0.1.
    weight = torch.tensor(stored[:2, :2], requires_grad=True)
    gate = ThresholdGate(stored, stored[:2, :2], [0, 1], np.float32([0.15, 0.15, 0]))
    masked = gate(weight)
    torch.testing.assert_close(masked, torch.tensor([[0.3, -0.1], [0, 0]]))
    ((masked * torch.tensor([[1.0, 2], [3, 4]])).sum() + sparsity_penalty([gate], 0.5)).backward()
    s, push = np.array([0.3 - 0.2, 0.3 + 0.4, 0]), 0.5 * np.exp([-0.15, -0.15, 0])
    np.testing.assert_allclose(gate.thresholds.grad, -s - push, rtol=1e-5)
    expected = [[1 + s[0] / 3, 2 - s[0] / 3], [s[1] / 3, s[1] / 3]]
    np.testing.assert_allclose(weight.grad, expected, rtol=1e-5)


def test_spafl_importance_step():
    moved = importance_step(np.float32([[0.4, -0.2], [-0.5, 0.1]]), np.float32([-0.2, 0.4]))
    np.testing.assert_allclose(moved, [[0.5, -0.1], [-0.3, 0.3]], rtol=1e-5)


def test_spafl_units_die_return_obey_the_budget_and_a_dead_layer_is_reset():
    model = Model(None, {"a.weight": np.float32([[0.1], [0.4], [0.3]])})

    def living(thresholds, cap=3):
        units, after = living_units(model, {"a": np.float32(thresholds)}, {"a": cap})
        return units["a"], after["a"].any()

    assert living([0.2, 0.2, 0.2]) == ([1, 2], True)
    assert living([0.05, 0.2, 0.2]) == ([0, 1, 2], True)
    assert living([0.05, 0.2, 0.2], cap=1) == ([1], True)
    assert living([0.05, 0.2, 0.2], cap=2) == ([1, 2], True)
    assert living([1, 1, 1]) == ([0, 1, 2], False)


@pytest.mark.parametrize(("alive", "width"), [(1, 64), (2, 2)])
def test_spafl_keeps_every_channel_group_of_a_nearly_dead_layer(alive, width):
    spec = spec_for(method="spafl")
    half = device_half(spec)
    served = half.served_stand_in(spec.ladder[0])
    served.arrays["conv2.thresholds"][alive:] = 1
    assert half.shared_model(served).layout.widths == spec.ladder[0] | {"conv2": width}


def test_spafl_sends_only_thresholds_and_takes_their_plain_mean():
    spec = spec_for(method="spafl")
    state, outcomes = run_rounds(spec, [patterns(30, 1), patterns(90, 2)], rounds=1)
    one, other = (outcome.update.arrays for outcome in outcomes)
    assert sum(array.size for array in one.values()) == 32 + 64 + 128 + 128
    weighted = server_half(spec).aggregate(
        state, [update(outcomes[0].update, 1), update(outcomes[1].update, 99)]
    )
    name = "conv2.thresholds"
    assert one[name].any()
    np.testing.assert_allclose(weighted.extras[name], (one[name] + other[name]) / 2)


@pytest.mark.parametrize(("share", "rival"), [(0, "fedavg"), (1, "local")])
def test_lgmix_at_its_extremes_is_fedavg_or_local_training(share, rival):
    fleet, personal = [patterns(40, 1), patterns(40, 2)], []
    for spec in (
        spec_for(method="lgmix", settings={"fixed_lambda": share}),
        spec_for(method=rival),
    ):
        state, outcomes = run_rounds(spec, fleet, rounds=2)
        served, device = server_half(spec).serve(state, spec.ladder[3]), device_half(spec)
        personal.append(device.own_model(served, outcomes[0].memory) or device.shared_model(served))
    torch.testing.assert_close(personal[0].weights, personal[1].weights, atol=1e-3, rtol=0)


def test_lgmix_weighs_by_the_spread_of_features():
    assert (spread_ratio(3, 1), spread_ratio(0, 0)) == (0.75, 0.5)
    _, (outcome, _) = run_rounds(spec_for(method="lgmix"), [patterns(40, 1), patterns(40, 2)], 1)
    assert outcome.memory.arrays["mixing"].tolist() == [0.5, 1]


@pytest.mark.parametrize("model", ["cnn", "lenet5"])
def test_attendings_reordering_leaves_the_outputs_unchanged(model):
    whole = random_model(spec_for(model=model).blueprint)
    scores = {group: RNG.random(width) for group, width in whole.layout.widths.items()}
    reordered = slice_model(whole, top_channels(scores, whole.layout.widths))
    assert not np.array_equal(reordered.weights["conv2.weight"], whole.weights["conv2.weight"])
    torch.testing.assert_close(logits(reordered), logits(whole), atol=1e-4, rtol=1e-4)


def test_attendings_folded_gates_act_as_the_gates_did():
    model = random_model(PLAIN["flatten"])
    gates = {group: RNG.random(width, "f4") for group, width in model.layout.widths.items()}
    network = Network(model).eval()
    network.layers["pool"].register_forward_hook(
        lambda *a: a[2] * torch.tensor(gates["first"])[:, None, None]
    )
    network.layers["relu"].register_forward_hook(lambda *a: a[2] * torch.tensor(gates["dense"]))
    expected = network(torch.from_numpy(random_images(model.blueprint)))
    torch.testing.assert_close(logits(fold_gates(model, gates)), expected)


@pytest.mark.parametrize(("matching", "sends_indices"), [("rank", False), ("index", True)])
def test_attending_sends_no_index_when_it_matches_by_rank(matching, sends_indices):
    spec = spec_for(method="attending", settings={"matching": matching, "scoring_epochs": 1})
    _, (outcome,) = run_rounds(spec, [patterns(40)], rounds=2)
    selection = update(outcome.update).payload.selection
    assert widths_of(selection) == spec.ladder[3] and (selection != spec.ladder[3]) == sends_indices


def test_fedmap_ranks_planted_useful_channels_first():
    def spec_of(width):
        nodes = [conv("a", "image", width), node("activation", "relu", "a"), *pooled_head("relu")]
        return spec_for(method="fedavg", blueprint=blueprint(*nodes))

    examples, planted = patterns(200, side=8), list(range(1, 16, 2))
    useful = federate(spec_of(8), [(0, examples)], rounds=10, steps=30).weights
    model = random_model(spec_of(16).blueprint)
    model.weights["head.weight"] *= 0.1
    model.weights["a.weight"][planted], model.weights["a.bias"][planted] = (
        useful["a.weight"],
        useful["a.bias"],
    )
    model.weights["head.weight"][:, planted], model.weights["head.bias"] = (
        useful["head.weight"],
        useful["head.bias"],
    )
    settings = device_half(spec_for(method="fedmap")).settings
    work = FitConfig(task(), None, None, examples, 60, Link())
    changes, _ = probe(model, {"a": np.zeros(16, "f4")}, {"a": 8}, work, settings)
    assert set(top_channels(changes, {"a": 4})["a"]) < set(planted)
    assert changes["a"].sum() == pytest.approx(0, abs=1e-4)


def test_fedmap_serves_any_size_in_the_order_of_its_logits():
    spec = spec_for(method="fedmap")
    server = server_half(spec)
    state = server.initial_state()
    state.extras["conv1.logits"][[20, 7]] = 2, 3
    assert server.serve(state, spec.ladder[5]).selection["conv1"] == [7, 20, 0, 1]
    offered = widths_of(server.offer(state, spec.ladder[2], None, RNG).selection)
    assert all(1.25 <= offered[group] / width <= 1.5 for group, width in spec.ladder[2].items())


def test_subfedavg_cuts_the_smallest_gains_and_weights_but_never_past_its_targets():
    def device(**settings):
        return device_half(spec_for(method="subfedavg", model="lenet5", settings=settings))

    model = random_model(device().spec.blueprint)
    model.weights["norm2.gain"] = np.float32([*range(1, 16), -99])
    assert device().candidate(model, {}).channels["conv2"] == [15, *range(14, 3, -1)]
    assert len(device(channel_step=0.9).candidate(model, {}).channels["conv2"]) == 8
    weight = model.weights["dense2.weight"]
    masks = {"dense2.weight": np.ones(weight.shape, bool)}
    shares = []
    for _ in range(3):
        masks = device(pruning="hybrid", weight_target=0.15).candidate(model, masks).masks
        shares.append(masks["dense2.weight"].mean())
    assert shares == pytest.approx([0.9, 0.85, 0.85], abs=1e-3)
    assert (
        np.abs(weight[masks["dense2.weight"]]).min()
        >= np.abs(weight[~masks["dense2.weight"]]).max()
    )


def test_subfedavg_cuts_only_while_its_masks_move_and_the_hold_out_agrees():
    kept = Cut({"a": list(range(50))}, {})
    assert not kept.differs_from(Cut({"a": list(range(50))[::-1]}, {}))
    assert kept.differs_from(Cut({"a": [*range(49), 60]}, {}))

    def density(**settings):
        spec = spec_for(method="subfedavg", settings={"pruning": "unstructured"} | settings)
        return run_rounds(spec, [patterns(60)], rounds=2)[1][0].update.masks["conv3.weight"].mean()

    assert density(min_accuracy=0) == pytest.approx(0.81, abs=1e-3)
    assert density(min_accuracy=1) == density(min_accuracy=0, epochs=1) == 1


def test_subfedavg_averages_each_weight_unweighted_over_those_who_kept_it():
    spec = spec_for(method="subfedavg")
    server, widths = server_half(spec), spec.ladder[5]
    state, updates = server.initial_state(), []
    for value, images, dropped in ((1, 900, [0, 2]), (3, 1, [2])):
        payload, _ = constant_changes(spec.layout, widths, value).split_off("statistic")
        mask = np.ones(payload.arrays["conv1.weight"].shape, bool)
        mask[0, 0, 0, dropped] = False
        updates.append(update(replace(payload, masks={"conv1.weight": mask}), images))
        server.check(updates[-1].payload, widths)
    change = (
        server.aggregate(state, updates).weights["conv1.weight"] - state.weights["conv1.weight"]
    )
    np.testing.assert_allclose(change[0, 0, 0], [3, 2, 0], atol=1e-6)


def test_a_method_without_masks_refuses_them():
    spec = spec_for()
    payload = constant_changes(spec.layout, spec.ladder[5])
    with pytest.raises(InputError, match="must be whole"):
        server_half(spec).check(
            replace(payload, masks={"head.bias": np.ones(3, bool)}), spec.ladder[5]
        )


def test_heterofl_keeps_statistics_for_each_size_and_leaves_absent_classes_alone():
    spec = spec_for(method="heterofl")
    server = server_half(spec)

    def filled(rung, value):
        forms = server.update_forms(spec.ladder[rung])
        arrays = {name: np.full(form.shape, value, np.float32) for name, form in forms.items()}
        kinds = {name: form.kind for name, form in forms.items()}
        return update(wire.Payload(spec.ladder[rung], arrays, kinds))

    state = server.aggregate(server.initial_state(), [filled(1, 2), filled(4, 6)])
    served = [server.serve(state, spec.ladder[rung]).arrays for rung in (0, 1, 3, 4)]
    assert [arrays["norm4.variance"][-1] for arrays in served] == [1, 2, 2, 4]
    assert [arrays["norm1.bias"][0] for arrays in served] == [4, 4, 4, 4]
    state, _ = run_rounds(spec, [patterns(40, labels=(0, 1))], rounds=1)
    moved = (state.weights["head.weight"] != server.initial_state().weights["head.weight"]).any(
        axis=1
    )
    assert moved.tolist() == [True, True, False]


def test_fedavg_settles_on_the_smallest_devices_size():
    spec = spec_for(method="fedavg")
    server = server_half(spec)
    state = server.initial_state()
    for rung in (3, 1):
        state = server.aggregate(state, [update(constant_changes(spec.layout, spec.ladder[rung]))])
    assert server.offer(state, spec.ladder[0], None, RNG).selection == spec.ladder[3]


def test_feddrop_draws_other_channels_each_time():
    spec = spec_for(method="feddrop")
    server = server_half(spec)
    one, other = (server.offer(server.initial_state(), spec.ladder[3], None, RNG) for _ in range(2))
    assert one.selection != other.selection and widths_of(one.selection) == spec.ladder[3]
