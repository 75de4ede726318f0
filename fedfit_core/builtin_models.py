"""The blueprints that a federation can name instead of sending one."""

from collections.abc import Callable

from fedfit_core import blueprint as ops
from fedfit_core.blueprint import IMAGE, Blueprint, ImageFormat, Node
from fedfit_core.errors import InputError


def _cnn(image: ImageFormat, classes: int) -> Blueprint:
    nodes: list[Node] = []

    def previous() -> tuple[str]:
        return (nodes[-1].name if nodes else IMAGE,)

    for layer, channels in enumerate((32, 64, 128, 128), start=1):
        nodes.append(
            ops.Conv(
                name=f"conv{layer}",
                inputs=previous(),
                channels=channels,
                kernel=(3, 3),
                padding=(1, 1),
                standardised=True,
            )
        )
        if layer < 4:
            # Pooling first gives the same result, and leaves the ReLU a quarter of the work.
            nodes.append(
                ops.MaxPool(name=f"pool{layer}", inputs=previous(), kernel=(2, 2), stride=(2, 2))
            )
        nodes.append(ops.Activation(name=f"relu{layer}", inputs=previous()))
    nodes.append(ops.GlobalPool(name="average", inputs=previous()))
    nodes.append(ops.Flatten(name="features", inputs=previous()))
    nodes.append(ops.Linear(name="head", inputs=previous(), channels=classes))
    return Blueprint(image=image, nodes=tuple(nodes))


_BUILDERS: dict[str, Callable[[ImageFormat, int], Blueprint]] = {"cnn": _cnn}


def builtin_blueprint(name: str, *, classes: int, image_size: int, channels: int) -> Blueprint:
    if name not in _BUILDERS:
        raise InputError(f"unknown model {name!r}; the built-in ones are: {', '.join(_BUILDERS)}")
    # Fixed values near those of photos, as nobody can see all of a federation's images.
    image = ImageFormat.model_validate(
        {
            "height": image_size,
            "width": image_size,
            "channels": channels,
            "mean": (0.45,) * channels,
            "std": (0.25,) * channels,
        }
    )
    return _BUILDERS[name](image, classes)
