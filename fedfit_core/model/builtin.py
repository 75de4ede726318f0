"""The blueprints that a federation can name instead of sending one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fedfit_core.model.blueprint import (
    Blueprint,
    BlueprintBuilder,
    ImageFormat,
    ImageSize,
    sides_of,
)
from fedfit_core.model.imagenet import mobilenet_v2, mobilenet_v3, resnet18
from fedfit_core.support.errors import InputError


class _Stage(NamedTuple):
    channels: int
    kernel: tuple[int, int]
    pool: tuple[int, int] | None = None
    stride: tuple[int, int] = (1, 1)
    pads_rows: bool = True


def _stages(image: ImageFormat) -> list[_Stage]:
    _, rows, _ = image.features
    if not image.has_front_end:
        return [*(_Stage(n, (3, 3), pool=(2, 2)) for n in (32, 64, 128)), _Stage(128, (3, 3))]
    if rows == 1:
        return [_Stage(32, (1, 5), (1, 2)), _Stage(64, (1, 5), (1, 2)), _Stage(64, (1, 5))]
    # Pooling over the bands forgives another voice's pitch. The last layer sees all that are left.
    return [
        _Stage(24, (5, 3), pool=(2, 2), stride=(2, 1)),
        _Stage(48, (3, 3), pool=(2, 2)),
        _Stage(64, (3, 3)),
        _Stage(96, ((rows + 1) // 8, 5), pads_rows=False),
    ]


def _cnn(image: ImageFormat, classes: int, *, batch_norm: bool) -> Blueprint:
    builder = BlueprintBuilder()
    for layer, stage in enumerate(_stages(image), start=1):
        builder.add(
            "conv",
            f"conv{layer}",
            channels=stage.channels,
            kernel=stage.kernel,
            stride=stage.stride,
            padding=(stage.kernel[0] // 2 * stage.pads_rows, stage.kernel[1] // 2),
            standardised=not batch_norm,
            bias=not batch_norm,
        )
        if batch_norm:
            builder.add("batch_norm", f"norm{layer}")
        if stage.pool:
            # Pooling first gives the same result, and leaves the ReLU less work.
            builder.add("max_pool", f"pool{layer}", kernel=stage.pool, stride=stage.pool)
        builder.add("activation", f"relu{layer}")
    builder.add("global_pool", "average")
    builder.add("flatten", "features")
    return builder.finish(image, classes)


def _lenet(
    image: ImageFormat,
    classes: int,
    *,
    convolutions: tuple[int, ...],
    dense: tuple[int, ...],
    batch_norm: bool,
) -> Blueprint:
    """The variant without batch norm has no biases either, as in SpaFL's experiments."""
    builder = BlueprintBuilder()
    for layer, channels in enumerate(convolutions, start=1):
        builder.add("conv", f"conv{layer}", channels=channels, kernel=(5, 5), bias=False)
        if batch_norm:
            builder.add("batch_norm", f"norm{layer}")
        builder.add("max_pool", f"pool{layer}", kernel=(2, 2), stride=(2, 2))
        builder.add("activation", f"relu{layer}")
    builder.add("flatten", "flat")
    for layer, channels in enumerate(dense, start=1):
        builder.add("linear", f"dense{layer}", channels=channels, bias=batch_norm)
        builder.add("activation", f"dense_relu{layer}")
    return builder.finish(image, classes, bias=batch_norm)


_BUILDERS: dict[str, Callable[[ImageFormat, int], Blueprint]] = {
    "cnn": partial(_cnn, batch_norm=False),
    "cnn-bn": partial(_cnn, batch_norm=True),
    "lenet5": partial(_lenet, convolutions=(6, 16), dense=(120, 84), batch_norm=True),
    "lenet5-caffe": partial(_lenet, convolutions=(20, 50), dense=(500,), batch_norm=False),
    "mnist-cnn": partial(_lenet, convolutions=(10, 20), dense=(50,), batch_norm=True),
    "resnet18": resnet18,
    "mobilenet-v2": mobilenet_v2,
    "mobilenet-v3-small": partial(mobilenet_v3, size="small", hidden_features=1024),
    "mobilenet-v3-large": partial(mobilenet_v3, size="large", hidden_features=1280),
}


def builtin_blueprint(
    name: str, *, classes: int, image_size: ImageSize, channels: int
) -> Blueprint:
    return blueprint_for(name, usual_format(image_size, channels), classes)


def blueprint_for(name: str, image: ImageFormat, classes: int) -> Blueprint:
    if name not in _BUILDERS:
        raise InputError(f"unknown model {name!r}; the built-in ones are: {', '.join(_BUILDERS)}")
    return _BUILDERS[name](image, classes)


def usual_format(size: ImageSize, channels: int) -> ImageFormat:
    # Fixed values near those of photos, as nobody can see all of a federation's images.
    scaling = {"mean": (0.45,) * channels, "std": (0.25,) * channels}
    return ImageFormat.model_validate({**sides_of(size), "channels": channels, **scaling})
