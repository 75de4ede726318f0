"""A model as data: a validated graph over a closed set of operations."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedfit_core.records import StrictRecord

IMAGE = "image"
"""The name by which nodes refer to the input."""

MAX_IMAGE_SIDE = 1024

NodeName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.]{0,149}$")]
Channels = Annotated[int, Field(ge=1, le=65_536)]
Extent = Annotated[int, Field(ge=1, le=64)]
Margin = Annotated[int, Field(ge=0, le=64)]
ActivationName = Literal[
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "silu",
    "gelu",
    "mish",
    "sigmoid",
    "tanh",
    "hardswish",
    "hardsigmoid",
]


class ImageFormat(StrictRecord):
    """What the model takes. `mean` and `std` are per channel, for pixels scaled to 0..1."""

    height: int = Field(ge=1, le=MAX_IMAGE_SIDE)
    width: int = Field(ge=1, le=MAX_IMAGE_SIDE)
    channels: Literal[1, 3]
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(ge=1e-6)], ...]

    @model_validator(mode="after")
    def _one_value_per_channel(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError("mean and std need one value per channel")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


class _Unary(StrictRecord):
    name: NodeName
    inputs: tuple[NodeName]


class _Layer(_Unary):
    channels: Channels
    bias: bool = True
    frozen: bool = False
    """Training leaves it as it is, and updates leave it out."""
    prunable: bool = True


class Conv(_Layer):
    """With `standardised`, each filter is centred, scaled to unit norm and multiplied by a gain.

    That uses only the weights that a slice holds, so every slice works without calibration.
    """

    op: Literal["conv"] = "conv"
    kernel: tuple[Extent, Extent]
    stride: tuple[Extent, Extent] = (1, 1)
    padding: tuple[Margin, Margin] = (0, 0)
    dilation: tuple[Extent, Extent] = (1, 1)
    groups: Channels = 1
    standardised: bool = False


STANDARDISE_EPSILON = 1e-4


class Linear(_Layer):
    op: Literal["linear"] = "linear"


class BatchNorm(_Unary):
    op: Literal["batch_norm"] = "batch_norm"
    epsilon: float = Field(default=1e-5, gt=0)
    momentum: float = Field(default=0.1, ge=0, le=1)
    fixed_statistics: bool = False
    """Training uses the stored mean and variance too, and never changes them."""
    frozen: bool = False
    """Its gain and bias stay as they are too."""

    @property
    def collects_statistics(self) -> bool:
        return not (self.fixed_statistics or self.frozen)


class Activation(_Unary):
    op: Literal["activation"] = "activation"
    function: ActivationName = "relu"
    slope: float = 0
    """Of `leaky_relu`, below zero."""


class _Pool(_Unary):
    kernel: tuple[Extent, Extent]
    stride: tuple[Extent, Extent]
    padding: tuple[Margin, Margin] = (0, 0)

    @model_validator(mode="after")
    def _windows_touch_the_image(self) -> Self:
        if any(2 * pad > side for pad, side in zip(self.padding, self.kernel, strict=True)):
            raise ValueError("padding may be at most half of the kernel")
        return self


class MaxPool(_Pool):
    op: Literal["max_pool"] = "max_pool"
    ceil_mode: bool = False


class AveragePool(_Pool):
    """Padding counts as zeros in the average."""

    op: Literal["average_pool"] = "average_pool"


class GlobalPool(_Unary):
    """The mean of each channel, as C x 1 x 1."""

    op: Literal["global_pool"] = "global_pool"


class Flatten(_Unary):
    op: Literal["flatten"] = "flatten"


class Unflatten(_Unary):
    """From C features to C x 1 x 1, as where dense layers make a squeeze-and-excite gate."""

    op: Literal["unflatten"] = "unflatten"


class Dropout(_Unary):
    op: Literal["dropout"] = "dropout"
    rate: float = Field(ge=0, lt=1)


class Add(StrictRecord):
    op: Literal["add"] = "add"
    name: NodeName
    inputs: tuple[NodeName, NodeName]


class Multiply(StrictRecord):
    """Either input may be C x 1 x 1, as in squeeze-and-excite."""

    op: Literal["multiply"] = "multiply"
    name: NodeName
    inputs: tuple[NodeName, NodeName]


class Concat(StrictRecord):
    """Joins its inputs along the channels."""

    op: Literal["concat"] = "concat"
    name: NodeName
    inputs: tuple[NodeName, ...] = Field(min_length=1, max_length=128)


Node = (
    Conv
    | Linear
    | BatchNorm
    | Activation
    | MaxPool
    | AveragePool
    | GlobalPool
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
    def head(self) -> Linear:
        last = self.nodes[-1]
        if not isinstance(last, Linear):
            raise ValueError("the last node must be a linear layer")
        return last
