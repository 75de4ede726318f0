import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from edge_sdk import InputError, Predictor
from edge_sdk.engines.torch.network import Network, NodeModule, standalone_module
from fedfit.models.adapting import image_format
from fedfit.models.importing import import_module
from fedfit_core.model.folding import unstandardised
from fedfit_core.model.layers import Conv
from fedfit_core.model.slicing import build_ladder, slice_model
from fedfit_core.options import HALVING
from fedfit_export.graph import export_onnx
from fedfit_export.metadata import Provenance
from tests.support import modules
from tests.support.models import blueprint, conv, node, pooled_head, random_images, random_model
from tests.support.random_blueprints import blueprints

IMAGE = image_format(16, 3, (0.4, 0.5, 0.6), (0.2, 0.3, 0.25))


def normalised(pixels):
    images = (torch.from_numpy(pixels) / 255 - torch.tensor(IMAGE.mean)) / torch.tensor(IMAGE.std)
    return images.permute(0, 3, 1, 2).contiguous()


def probabilities(output):
    return (output["logits"] if isinstance(output, dict) else output).softmax(1).detach().numpy()


def through_onnx(model, pixels):
    classes = tuple(map(str, range(model.blueprint.head.channels)))
    return Predictor(export_onnx(model, Provenance(classes=classes))).probabilities(pixels)


@pytest.mark.parametrize(
    ("build", "widths"),
    [
        (modules.Residual, {"stem.0": 16, "conv1.0": 8, "conv3": 24}),
        (modules.Functional, {"conv1": 16, "conv2": 16, "fc1": 32}),
        (modules.vgg, {"0.0": 16, "2.0": 16, "7": 32}),
        (modules.Mobile, {"stem.0": 16, "expand.0": 48, "excite.0": 8, "dense_excite.0": 8}),
        (modules.Fire, {"squeeze": 16, "narrow": 16, "wide": 24}),
        (modules.Dense, {"stem": 16, "layers.0.2": 12, "layers.1.2": 12}),
        (modules.Modern, {"stem": 8, "down": 16, "expand": 48, "inner.0": 16}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_family_is_imported_pruned_and_given_back(build, widths):
    torch.manual_seed(0)
    module = modules.with_statistics(build()).train()
    model = import_module(module, IMAGE)
    assert module.training and model.layout.widths == widths
    pixels = random_images(model.blueprint, count=5, seed=1)
    expected = probabilities(module.eval()(normalised(pixels)))
    np.testing.assert_allclose(through_onnx(model, pixels), expected, atol=1e-5)
    small = slice_model(model, build_ladder(model.layout, HALVING)[2])
    expected = probabilities(Network(small).eval()(torch.from_numpy(pixels)))
    np.testing.assert_allclose(through_onnx(small, pixels), expected, atol=1e-5)
    plain = standalone_module(small)
    np.testing.assert_allclose(probabilities(plain(normalised(pixels))), expected, atol=1e-5)
    assert all(type(one).__module__.startswith("torch.") for one in plain.modules())


@st.composite
def random_blueprints(draw):
    nodes, widths = [conv("n0", "image", 16)], {"n0": 16}
    for number in range(1, draw(st.integers(3, 9))):
        name, last = f"n{number}", nodes[-1]["name"]
        other = draw(st.sampled_from(sorted(widths)))
        width = widths[last]
        function = draw(st.sampled_from(["relu", "relu6", "silu", "hardswish", "tanh", "mish"]))
        window = {"kernel": (3, 3), "stride": (1, 1), "padding": (1, 1)}
        options = [
            (conv(name, last, 24, side=1), 24),
            (conv(name, last, width, groups=draw(st.sampled_from([1, 4, width]))), width),
            (node("batch_norm", name, last), width),
            (node("activation", name, last, function=function), width),
            (
                node(draw(st.sampled_from(["max_pool", "average_pool"])), name, last, **window),
                width,
            ),
            (node("concat", name, last, other), width + widths[other]),
        ]
        if widths[other] == width:
            options += [(node(op, name, last, other), width) for op in ("add", "multiply")]
        chosen, widths[name] = draw(st.sampled_from(options))
        nodes.append(chosen)
    return blueprint(*nodes, *pooled_head(nodes[-1]["name"]))


@settings(max_examples=25)
@given(random_blueprints())
def test_a_random_graph_comes_back_from_torch_with_its_groups_and_outputs(original):
    model = random_model(original)
    imported = import_module(standalone_module(model), original.image)
    assert imported.layout.widths == model.layout.widths
    pixels, widths = random_images(original, seed=2), build_ladder(model.layout, HALVING)[-1]
    expected = probabilities(Network(slice_model(model, widths)).eval()(torch.from_numpy(pixels)))
    np.testing.assert_allclose(
        through_onnx(slice_model(imported, widths), pixels), expected, atol=1e-4
    )


class Odd(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.conv, self.step, self.fc = nn.Conv2d(3, 3, 3, padding=1), step, nn.Linear(3, 3)

    def forward(self, x):
        return self.fc(self.step(self.conv(x)).mean((2, 3)))


def changes_a_view(x):
    x.flatten(1).relu_()
    return x


class Locked(nn.Identity):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def twice():
    layer = nn.Conv2d(3, 3, 1)
    return nn.Sequential(layer, layer)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (nn.Sequential(nn.Softplus()), r"'softplus' in step\.0 \(Softplus\)"),
        (nn.LayerNorm([3, 16, 16]), "a weight for each pixel"),
        (nn.ConstantPad2d(1, 0.5), "other than zeros"),
        (Locked(), "the module cannot be copied: TypeError"),
        (lambda x: x.permute(0, 1, 3, 2), r"'permute' in the model's own forward, at .*\.py:\d+"),
        (nn.Upsample(scale_factor=2), r"'upsample_nearest2d' in step \(Upsample\)"),
        (nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), r"'pad' in step \(Conv2d\)"),
        (nn.AvgPool2d(3, padding=1, count_include_pad=False), "needs count_include_pad=True"),
        (lambda x: x[:, :, :8], "'slice' .* it takes a part"),
        (lambda x: x * torch.arange(16.0), "its constant differs between pixels"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export cannot trace the model"),
        (twice(), "its weights are used twice"),
        (changes_a_view, "outputs differ from the module's"),
        (nn.Conv2d(3, 3, 17), r"does not run on images of 16 x 16 pixels .*--image-size"),
    ],
)
def test_what_cannot_be_imported_is_named_with_its_place(step, message):
    with pytest.raises(InputError, match=message):
        import_module(Odd(step), IMAGE)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: x.view(len(x), 3, -1).mean(2),
        lambda x: x.flatten(2).amax(-1),
        lambda x: x.mean(3).mean(2),
        lambda x: nn.functional.adaptive_avg_pool2d(x, 1)[:, :, 0, 0],
    ],
)
def test_each_usual_way_to_pool_an_image_is_understood(pool):
    class Pooled(Odd):
        def forward(self, x):
            return self.fc(pool(self.conv(x)))

    assert import_module(Pooled(None), IMAGE).layout.widths == {"conv": 3}


def test_a_strided_one_by_one_convolution_on_few_channels_has_the_right_gradients():
    """Left to oneDNN, this corrupts the heap on AVX2."""
    torch.manual_seed(0)
    node = Conv(name="c", inputs=("image",), channels=4, kernel=(1, 1), stride=(2, 2), bias=False)
    layer, x = NodeModule(node), torch.randn(32, 4, 9, 9).to(memory_format=torch.channels_last)
    layer.weight = torch.nn.Parameter(torch.randn(4, 4, 1, 1).to(memory_format=torch.channels_last))
    layer([x], None).square().sum().backward()
    exact = layer.weight.detach().double().requires_grad_()
    torch.nn.functional.conv2d(x.double(), exact, stride=2).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, exact.grad.float(), rtol=1e-3, atol=1e-2)


def test_a_module_that_keeps_a_result_is_imported_and_left_as_it_was():
    module = Odd(nn.DataParallel(nn.Conv2d(3, 3, 1)))
    prune.l1_unstructured(module.conv, "weight", 0.5)
    assert (import_module(module, IMAGE).weights["conv.weight"] == 0).sum() == 40
    assert isinstance(module.step, nn.DataParallel)


@settings(max_examples=80)
@given(blueprints())
def test_any_blueprint_gives_the_same_answers_in_onnx_and_as_a_plain_module(graph):
    model = unstandardised(random_model(graph))
    model = slice_model(model, {group: min(2, n) for group, n in model.layout.widths.items()})
    pixels, image = random_images(graph), graph.image
    expected = probabilities(Network(model).eval()(torch.from_numpy(pixels)))
    np.testing.assert_allclose(through_onnx(model, pixels), expected, atol=1e-4)
    floats = (torch.from_numpy(pixels) / 255 - torch.tensor(image.mean)) / torch.tensor(image.std)
    plain = standalone_module(model)(floats.permute(0, 3, 1, 2).contiguous())
    np.testing.assert_allclose(probabilities(plain), expected, atol=1e-4)


def test_zeros_before_a_maximum_stay_zeros():
    """A runtime may merge the two, and a pool's own padding never wins."""
    step = nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3))
    module = Odd(step).eval()
    module.conv.bias.data -= 5
    pixels = random_images((model := import_module(module, IMAGE)).blueprint)
    expected = probabilities(module(normalised(pixels)))
    np.testing.assert_allclose(through_onnx(model, pixels), expected, atol=1e-5)
