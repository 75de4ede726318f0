"""A model as data: a validated graph over a closed set of operations."""

from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedfit_core.model.layers import BatchNorm, Conv, GroupNorm, LayerNorm, Linear, PRelu
from fedfit_core.model.operations import (
    IMAGE,
    MAX_IMAGE_SIDE,
    Activation,
    Add,
    AveragePool,
    Concat,
    Dropout,
    Flatten,
    GlobalPool,
    MaxPool,
    Multiply,
    Pad,
    Resize,
    Select,
    Side,
    Unflatten,
)
from fedfit_core.model.signals import (
    KINDS,
    MOST_CHANNELS,
    MOST_SAMPLES,
    InputKind,
    Signal,
    kind_of,
)
from fedfit_core.support.records import StrictRecord

ResizeRule = Literal["crop", "pad", "stretch"]
"""How a picture of another shape is made to fit."""

ImageSize = int | tuple[int, int]
"""A square's side, or a height and a width."""


def sides_of(size: ImageSize) -> dict[str, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return {"height": height, "width": width}


class ImageFormat(StrictRecord):
    """What the model takes. `mean` and `std` are per channel, for pixels scaled to 0..1.

    With a `signal`, it is one row of float samples.
    """

    height: Side
    width: int = Field(ge=1, le=MOST_SAMPLES)
    channels: int = Field(ge=1, le=MOST_CHANNELS)
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(ge=1e-6)], ...]
    resize: ResizeRule = "crop"
    signal: Signal | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError("mean and std need one value per channel")
        if self.signal:
            self.signal.check(self.shape)
        elif self.channels not in (1, 3) or self.width > MAX_IMAGE_SIDE:
            raise ValueError(f"an image has 1 or 3 channels, and sides up to {MAX_IMAGE_SIDE}")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def kind(self) -> InputKind:
        return kind_of(self.signal)

    @property
    def dtype(self) -> str:
        return KINDS[self.kind].dtype

    @property
    def has_front_end(self) -> bool:
        """Whether a graph of its own runs before the first layer, on a sample of fixed size.

        Without one, the layers read scaled pixels, and so can work on fewer or on grey ones.
        """
        return bool(KINDS[self.kind].front_ends)

    @property
    def features(self) -> tuple[int, int, int]:
        """What the first layers read, with the channels first."""
        if self.signal:
            return self.signal.features(self.width, self.channels)
        return self.channels, self.height, self.width


Node = (
    Conv
    | Linear
    | BatchNorm
    | GroupNorm
    | LayerNorm
    | PRelu
    | Activation
    | MaxPool
    | AveragePool
    | GlobalPool
    | Resize
    | Pad
    | Select
    | Flatten
    | Unflatten
    | Dropout
    | Add
    | Multiply
    | Concat
)
TaggedNode = Annotated[Node, Field(discriminator="op")]


class Blueprint(StrictRecord):
    """Nodes in running order. The last one is the head: a linear layer with one output a class.

    This checks the wiring; `layout_of` checks the shapes.
    """

    format: Literal[1] = 1
    image: ImageFormat
    nodes: tuple[TaggedNode, ...] = Field(min_length=1, max_length=2000)

    @model_validator(mode="after")
    def _is_wired(self) -> Self:
        known, unused = {IMAGE}, set[str]()
        for node in self.nodes:
            if node.name in known:
                raise ValueError(f"the name {node.name!r} is used twice")
            for source in node.inputs:
                if source not in known:
                    raise ValueError(f"node {node.name!r} reads {source!r}, which is not before it")
            known.add(node.name)
            unused = unused.difference(node.inputs) | {node.name}
        if dangling := unused - {self.head.name}:
            raise ValueError(f"nothing reads the output of node {min(dangling)!r}")
        return self

    @property
    def layers(self) -> list[Conv | Linear]:
        return [node for node in self.nodes if isinstance(node, Conv | Linear)]

    @property
    def norms(self) -> list[BatchNorm]:
        return [node for node in self.nodes if isinstance(node, BatchNorm)]

    @property
    def head(self) -> Linear:
        last = self.nodes[-1]
        if not isinstance(last, Linear):
            raise ValueError("the last node must be a linear layer")
        return last

    def with_classes(self, count: int) -> Self:
        return self.model_copy(update={"nodes": (*self.nodes[:-1], self.head.resized(count))})


@lru_cache(maxsize=64)
def scaled_down(blueprint: Blueprint, height: int) -> Blueprint:
    """It takes the same images, and works on this many rows of pixels."""
    image, builder = blueprint.image, BlueprintBuilder()
    if height == image.height:
        return blueprint
    # Bilinear scaling alone would skip pixels, and turn fine patterns into noise.
    if (factor := min(image.height // height, image.width, 64)) > 1:
        builder.add("average_pool", "_fewer_pixels", kernel=(factor,) * 2, stride=(factor,) * 2)
    if factor * height != image.height:
        width = max(1, round(image.width * height / image.height))
        builder.add("resize", "_resized", size=(height, width))
    nodes = [
        node.model_dump()
        | {"inputs": [builder.last if one == IMAGE else one for one in node.inputs]}
        for node in blueprint.nodes
    ]
    return Blueprint.model_validate({"image": image, "nodes": builder.nodes + nodes})


class BlueprintBuilder:
    """Collects nodes. Each reads the one before it, unless it is given `inputs`."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, object]] = []
        self.last = IMAGE

    def add(self, op: str, name: str, **fields: object) -> None:
        self.nodes.append({"op": op, "name": name, "inputs": (self.last,), **fields})
        self.last = name

    def finish(
        self, image: ImageFormat, classes: int, *, bias: bool = True, head: str = "head"
    ) -> Blueprint:
        self.add("linear", head, channels=classes, bias=bias)
        return Blueprint.model_validate({"image": image, "nodes": self.nodes})
