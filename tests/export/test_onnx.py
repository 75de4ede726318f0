import json
import typing

import numpy as np
import onnx
import pytest
import torch

from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.network import Network
from edge_sdk.resources import read_profile
from fedfit_core.model.folding import fold
from fedfit_core.model.operations import ActivationName
from fedfit_core.model.slicing import build_ladder, slice_model
from fedfit_core.options import HALVING
from fedfit_core.support.errors import DataError, FormatError
from fedfit_export import Predictor
from fedfit_export.graph import GraphBuilder, export_onnx
from fedfit_export.int8 import export_int8
from fedfit_export.metadata import Provenance
from fedfit_export.runtime import onnxruntime
from tests.support import models
from tests.support.models import ALL, CNN, conv, node, pooled_head, random_images, random_model

PROVENANCE = Provenance(classes=("a", 'b "quoted"', "ç"), federation="f", version=12, trained=True)


def assert_parity(model):
    images = random_images(model.blueprint, count=5)
    file = export_onnx(model, PROVENANCE)
    onnx.checker.check_model(file, full_check=True)
    expected = Network(model).eval()(torch.from_numpy(images)).log_softmax(1).detach().numpy()
    # In logs, as probabilities near 0 or 1 would hide a difference.
    actual = np.log(Predictor(file).probabilities(images))
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ALL)
def test_onnx_and_torch_agree_at_every_size(name):
    model = random_model(ALL[name])
    for widths in build_ladder(model.layout, HALVING):
        assert_parity(slice_model(model, widths))


@pytest.mark.parametrize("function", typing.get_args(ActivationName))
def test_every_activation_agrees(function):
    nodes = [conv("a", "image", 8), node("activation", "b", "a", function=function)]
    model = random_model(models.blueprint(*nodes, *pooled_head("b")))
    model.weights["a.weight"] *= 3
    assert_parity(model)


@pytest.mark.parametrize(
    ("side", "kernel", "stride", "pad"), [(5, 2, 2, 1), (6, 3, 2, 1), (7, 2, 3, 0)]
)
def test_ceil_mode_pooling_agrees_at_the_edge(side, kernel, stride, pad):
    window = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "padding": (pad,) * 2}
    nodes = [
        node("max_pool", "pool", "image", ceil_mode=True, **window),
        node("flatten", "flat", "pool"),
        node("linear", "head", "flat", channels=3),
    ]
    assert_parity(random_model(models.blueprint(*nodes, side=side)))


def test_the_file_holds_small_dense_tensors():
    model = random_model(CNN)
    for widths in build_ladder(model.layout, HALVING):
        file = export_onnx(slice_model(model, widths), PROVENANCE)
        tensors = {
            t.name: onnx.numpy_helper.to_array(t)
            for t in onnx.load_from_string(file).graph.initializer
        }
        assert tensors["conv2.weight"].shape == (widths["conv2"], widths["conv1"], 3, 3)
        assert tensors["head.weight"].shape == (3, widths["conv4"])
        assert all(array.all() for array in tensors.values())
        weights = sum(array.size for name, array in tensors.items() if "." in name)
        assert Predictor(file).info.parameters == weights


def test_the_file_stands_alone():
    proto = onnx.load_from_string(export_onnx(random_model(CNN), PROVENANCE))
    (image,), (output,) = proto.graph.input, proto.graph.output
    assert (image.name, output.name) == ("image", "probabilities")
    assert image.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert [d.dim_param or d.dim_value for d in image.type.tensor_type.shape.dim] == [
        "N",
        16,
        16,
        3,
    ]
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["classes"]) == list(PROVENANCE.classes)
    assert (metadata["version"], metadata["resize"]) == ("12", "center_crop_bilinear")


def test_a_norm_is_folded_only_where_its_layer_has_no_other_reader():
    folded = fold(random_model(ALL["batch_norm"]))
    norms = [node.name for node in folded.blueprint.nodes if node.op == "batch_norm"]
    assert norms == ["standing", "shared_input"]


@pytest.mark.parametrize("features", [(), read_profile().cpu_features], ids=["oldest", "this"])
@pytest.mark.parametrize("name", ALL)
def test_int8_stays_close_to_float(name, features):
    folded = fold(random_model(ALL[name]))
    images = random_images(folded.blueprint, count=32)
    examples = Examples.of(images, np.zeros(32, np.int64))
    file = export_int8(folded, PROVENANCE, examples, cpu_features=features, threads=1)
    onnx.checker.check_model(file, full_check=True)
    quantised, exact = Predictor(file), Predictor(export_onnx(folded, PROVENANCE))
    assert quantised.info == exact.info.model_copy(update={"precision": "int8"})
    assert onnx.TensorProto.INT8 in {
        t.data_type for t in onnx.load_from_string(file).graph.initializer
    }
    np.testing.assert_allclose(
        quantised.probabilities(images), exact.probabilities(images), atol=0.05
    )


def test_a_predictor_names_what_is_wrong_with_a_file(tmp_path):
    (tmp_path / "text.onnx").write_text("hello")
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "foreign.onnx").write_bytes(GraphBuilder(fold(random_model(CNN))).build())
    for name, cause in [
        ("missing", "No such file"),
        ("text", "not a readable ONNX file"),
        ("empty", "not a readable ONNX file"),
        ("foreign", "not exported by fedfit"),
    ]:
        with pytest.raises(FormatError, match=f"{name}.onnx: .*{cause}"):
            Predictor(tmp_path / f"{name}.onnx")


def with_properties(content, **changes):
    """A key that is given as None is left out."""
    file = onnx.load_from_string(content)
    properties = {entry.key: entry.value for entry in file.metadata_props} | changes
    onnx.helper.set_model_props(file, {k: v for k, v in properties.items() if v is not None})
    return file.SerializeToString()


def test_a_file_of_the_first_format_opens_and_one_of_a_later_format_is_refused():
    content = export_onnx(random_model(CNN), PROVENANCE)
    first = with_properties(content, fedfit_format="1", roster=None, signal=None)
    assert Predictor(first).info == Predictor(content).info
    with pytest.raises(FormatError, match="it has format 3: upgrade fedfit"):
        Predictor(with_properties(content, fedfit_format="3"))


def test_a_prediction_names_the_likeliest_class():
    predictor = Predictor(export_onnx(random_model(CNN), PROVENANCE))
    (image,) = batch = random_images(CNN, count=1)
    prediction, expected = predictor.predict(image), predictor.probabilities(batch)[0]
    assert prediction.probabilities == expected.tolist()
    assert (prediction.label, prediction.confidence) == (
        PROVENANCE.classes[expected.argmax()],
        expected.max(),
    )
    with pytest.raises(DataError, match="N x 16 x 16 x 3"):
        predictor.probabilities(batch[:, 1:])


@pytest.mark.parametrize(("machine", "largest"), [("x86_64", 63), ("aarch64", 127)])
def test_int8_convolutions_really_run_on_integers_that_cannot_saturate(
    monkeypatch, machine, largest
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    folded, examples = fold(random_model(CNN)), Examples.noise(8, CNN.image, 3)
    file = export_int8(folded, PROVENANCE, examples, cpu_features=("avx2",), threads=1)
    tensors = {tensor.name: tensor for tensor in onnx.load_from_string(file).graph.initializer}
    assert np.abs(onnx.numpy_helper.to_array(tensors["conv2.weight"])).max() == largest
    options = onnxruntime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    onnxruntime().InferenceSession(file, options, providers=["CPUExecutionProvider"])
    operations = [node.op_type for node in onnx.load("optimised.onnx").graph.node]
    assert operations.count("QLinearConv") == 3 and operations.count("Relu") <= 1
