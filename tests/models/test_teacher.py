"""The teacher's weights and graph, and what `create` makes when nothing is said."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from edge_sdk import InputError
from fedfit.models.adapting import image_format
from fedfit.models.choice import usual_preset
from fedfit.models.known_ladder import known_ladder
from fedfit.models.teacher import load_teacher
from fedfit.models.weights import IMAGENET
from fedfit_core.creation import NewFederation
from fedfit_core.model.blueprint import initial_model
from fedfit_export.teacher import StagedTeacher
from tests.support.server import RunningCoordinator, fedfit, fedfit_json
from tests.support.weights import (
    published_file,
    stand_in_for_the_preset,
    teacher_tensors,
    write_teacher,
)


def as_published(pixels, grid):
    """DINOv2, straight from its tensors."""
    tensors = {name: torch.from_numpy(one).double() for name, one in teacher_tensors().items()}

    def both(layer):
        return tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]

    def norm(x, layer):
        return functional.layer_norm(x, x.shape[-1:], *both(layer), 1e-6)

    x = torch.from_numpy((pixels / 255 - IMAGENET[0]) / IMAGENET[1]).permute(0, 3, 1, 2)
    x = functional.conv2d(x, *both("embeddings.patch_embeddings.projection"), 2).flatten(2).mT
    first, table = tensors["embeddings.position_embeddings"].split([1, 196], 1)
    table = functional.interpolate(table.mT.unflatten(2, (14, 14)), grid, mode="bicubic")
    token = (tensors["embeddings.cls_token"] + first).expand(len(x), 1, -1)
    x = torch.cat([token, x + table.flatten(2).mT], 1)
    for block in ("encoder.layer.0", "encoder.layer.1"):
        y = norm(x, f"{block}.norm1")
        parts = (
            functional.linear(y, *both(f"{block}.attention.attention.{one}"))
            for one in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(
            *(one.unflatten(2, (2, -1)).transpose(1, 2) for one in parts)
        )
        y = functional.linear(
            y.transpose(1, 2).flatten(2), *both(f"{block}.attention.output.dense")
        )
        x = x + y * tensors[f"{block}.layer_scale1.lambda1"]
        y = functional.gelu(functional.linear(norm(x, f"{block}.norm2"), *both(f"{block}.mlp.fc1")))
        x = (
            x
            + functional.linear(y, *both(f"{block}.mlp.fc2"))
            * tensors[f"{block}.layer_scale2.lambda1"]
        )
    x = norm(x, "layernorm")
    return torch.cat([x[:, 0], x[:, 1:].mean(1)], 1).numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_teacher(tmp_path_factory.mktemp("teacher"))


@settings(max_examples=8)
@given(st.sampled_from([(24, 24), (18, 18), (16, 36)]), st.sampled_from([1, 3]), st.integers(0, 9))
def test_it_computes_what_the_published_network_does(folder, shape, channels, seed):
    rng = np.random.default_rng(seed)
    image = image_format(
        shape, channels, rng.uniform(0, 1, channels), rng.uniform(0.2, 1, channels)
    )
    teacher, weights = load_teacher(folder, image)
    node = teacher.node(shape[0] * shape[1] // 4)
    pixels = rng.integers(0, 256, (2, *image.shape), np.uint8)
    stored = f"teacher.0.positions/{shape[0] * shape[1] // 4}"
    assert stored in weights and teacher.source == "the admin's own file"
    found = StagedTeacher(node, image, lambda _: weights)(pixels)
    np.testing.assert_allclose(found, as_published(pixels, node.grid), atol=2e-4)


def test_other_weights_are_refused_as_a_teacher():
    Path("w.safetensors").write_bytes(published_file("cnn"))
    with pytest.raises(InputError, match="not a DINOv2"):
        load_teacher("w.safetensors", image_format(16, 3, (0,), (1,)))


@pytest.mark.parametrize(
    ("said", "is_usual"),
    [
        ({}, True),
        (
            {"rounds": 3, "sizes": [1], "teacher": False, "image_size": "96x128", "model": None},
            True,
        ),
        ({"epsilon": 3, "settings": {"personal_head": False}}, True),
        ({"method": "head", "secure_aggregation": True, "teacher_weights": "file"}, True),
        ({"model": "cnn"}, False),
        ({"method": "fedavg"}, False),
        ({"weights": "file"}, False),
        ({"settings": {"epochs": 2}}, False),
        ({"average": "median"}, False),
        ({"image_size": 28}, False),
        ({"input": "sound"}, False),
    ],
)
def test_only_saying_nothing_about_the_model_gives_the_usual_one(said, is_usual):
    assert usual_preset({"name": "f", "classes": ["a", "b"]} | said) == (
        "photos" if is_usual else None
    )


def test_the_known_ladder_keeps_to_each_share():
    request = NewFederation(
        name="f", classes=("a", "b"), model="mobilenet-v3-small", image_size=192
    )
    model, shares = initial_model(request.to_spec().blueprint, 0), (1, 1 / 2, 1 / 4, 1 / 8)
    spec = request.model_copy(update={"ladder": known_ladder(model, shares)}).to_spec()
    assert all(
        0.8 * one < spec.macs_fraction(own) <= one
        for one, own in zip(shares, spec.ladder, strict=True)
    )
    assert known_ladder(model, (1, 1 / 4)) == []


def test_the_command_and_the_rest_call_make_the_same_federation():
    stand_in_for_the_preset()
    server = RunningCoordinator(Path.cwd())
    with server:
        typed = fedfit_json("create", "typed", "--classes", "a,b", env=server.env)
        body = {"name": "posted", "classes": ["a", "b"]}
        posted = server.request("POST", "/v1/federations", json=body).json()
        bare = server.request(
            "POST", "/v1/federations", json=body | {"name": "bare", "teacher": False}
        ).json()
        upgraded = server.request("POST", "/v1/federations/bare/upgrade", json={}).json()
    for key in ("method", "ladder", "image_shape", "resize"):
        assert typed[key] == posted[key] == upgraded[key]
    assert (typed["method"], typed["resize"], typed["image_shape"]) == (
        "head",
        "stretch",
        [192, 192, 3],
    )
    assert [one["is_teacher"] for one in typed["ladder"]] == [True] * 2 + [False] * 4
    assert bare["ladder"] == typed["ladder"][2:]


def test_without_the_hub_nothing_poor_is_made_in_its_place(server):
    said = fedfit("create", "offline", "--classes", "a,b", env=server.env, check=False).stderr
    posted = server.request(
        "POST", "/v1/federations", json={"name": "offline", "classes": ["a", "b"]}
    )
    assert posted.status_code == 422
    for text in (said, posted.json()["detail"]):
        assert "give that file as --weights, with --preset photos" in text
    Path("w.safetensors").write_bytes(published_file("mobilenet-v3-small"))
    create = (
        "create",
        "offline",
        "--classes",
        "a,b",
        "--preset",
        "photos",
        "--weights",
        "w.safetensors",
    )
    said = fedfit(*create, env=server.env, check=False).stderr
    assert "as --teacher-weights" in said and "--no-teacher" in said
    assert fedfit_json("status", env=server.env) == []
