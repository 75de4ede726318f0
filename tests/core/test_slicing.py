import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from edge_sdk.engines.torch.network import Network
from fedfit_core.model.blueprint import layout_of
from fedfit_core.model.slicing import build_ladder, check_selection, slice_model
from fedfit_core.options import HALVING
from fedfit_core.support.errors import InputError
from tests.support.models import ALL, PLAIN, random_images, random_model, selections


def masked_logits(model, selection, images):
    """The full model, with every channel outside the selection zeroed wherever it appears."""
    network, layout = Network(model).eval(), model.layout
    for name, layer in network.layers.items():
        keep = []
        for group, repeat in layout.channels[name]:
            kept = selection.get(group, 1)
            kept = range(kept) if isinstance(kept, int) else kept
            keep += [c in kept for c in range(layout.widths.get(group, 1)) for _ in range(repeat)]
        mask = torch.tensor(keep).view(-1, *[1] * (len(layout.shapes[name]) - 1))
        layer.register_forward_hook(lambda _, __, output, mask=mask: output * mask)
    return network(images)


@pytest.mark.parametrize("name", PLAIN)
@settings(max_examples=25)
@given(data=st.data())
def test_a_slice_computes_what_the_masked_full_model_computes(name, data):
    model = random_model(PLAIN[name])
    selection = data.draw(selections(model.layout))
    images = torch.from_numpy(random_images(model.blueprint))
    small = Network(slice_model(model, selection)).eval()(images)
    torch.testing.assert_close(small, masked_logits(model, selection, images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_a_network_runs_a_slice_of_itself_as_the_physical_slice_does(name):
    model = random_model(ALL[name])
    network, images = Network(model).eval(), torch.from_numpy(random_images(model.blueprint))
    for widths in build_ladder(model.layout, HALVING):
        physical = Network(slice_model(model, widths)).eval()(images)
        torch.testing.assert_close(network(images, network.slice_index(widths)), physical)


@pytest.mark.parametrize("name", ALL)
def test_counts_agree_with_torch_at_every_size(name):
    model = random_model(ALL[name])
    for widths in build_ladder(model.layout, HALVING):
        network = Network(slice_model(model, widths)).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.from_numpy(random_images(model.blueprint, count=1)))
        assert model.layout.macs(widths) == counter.get_total_flops() // 2
        assert model.layout.parameters(widths) == sum(p.numel() for p in network.parameters())


def test_a_slice_takes_rows_and_columns_in_the_selections_order():
    model = random_model(PLAIN["residual"])
    small = slice_model(model, {"stem": [5, 2], "inner": [7]})
    expected = model.weights["outer.weight"][[5, 2]][:, [7]]
    np.testing.assert_array_equal(small.weights["outer.weight"], expected)
    assert not np.shares_memory(small.weights["head.bias"], model.weights["head.bias"])


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"stem": 4}, "no channel of group 'inner'"),
        ({"stem": 4, "inner": []}, "no channel of group 'inner'"),
        ({"stem": -1, "inner": 4}, "no channel of group 'stem'"),
        ({"stem": 17, "inner": 4}, r"outside 0\.\.15"),
        ({"stem": 10**30, "inner": 4}, r"outside 0\.\.15"),
        ({"stem": [0, -1], "inner": 4}, r"outside 0\.\.15"),
        ({"stem": [3, 3], "inner": 4}, "repeats an index"),
        ({"stem": 4, "inner": 4, "head": 2}, "unknown channel group, 'head'"),
    ],
)
def test_a_bad_selection_is_named(selection, message):
    with pytest.raises(InputError, match=message):
        check_selection(selection, layout_of(PLAIN["residual"]).widths)
