"""A frozen vision transformer, as one operation. It runs forward only, and is never pruned."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedfit_core.model.operations import Extent, Unary
from fedfit_core.model.tensors import Axis, Coupling, Segment, Shape, Spans, TensorSpec
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import StrictRecord

TEACHER = "teacher"
"""The name of a teacher's node. Among a size's widths, it gives the number of patches."""
NORM_EPSILON = 1e-6

Width = Annotated[int, Field(ge=1, le=8192)]


class Architecture(StrictRecord):
    patch: Extent
    width: Width
    hidden: Width
    heads: Extent
    depth: Extent

    @model_validator(mode="after")
    def _divides_into_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError("the width must divide into the heads")
        return self

    @property
    def features(self) -> int:
        """The class token, and then the mean of the patches."""
        return 2 * self.width

    def stage_shapes(self, stage: int, channels: int, patches: int) -> dict[str, Shape]:
        """Stage 0 embeds the patches, and each later one is a block. Matrices are inputs first."""
        width, hidden = self.width, self.hidden
        shapes: dict[str, Shape] = {
            "filters": (width, channels, self.patch, self.patch),
            "positions": (patches, width),
            "token": (1, width),
        }
        if stage:
            layers = {"qkv": (width, 3 * width), "mix": (width, width)}
            layers |= {"up": (width, hidden), "down": (hidden, width)}
            shapes = {f"{name}.matrix": shape for name, shape in layers.items()}
            shapes |= {f"{name}.offset": shape[1:] for name, shape in layers.items()}
        if stage == self.depth:
            shapes |= {"last.scale": (width,), "last.offset": (width,)}
        return {f"{stage}.{role}": shape for role, shape in shapes.items()}


class Transformer(Unary):
    """It scales its input to `grid` patches. The blocks' norms are folded into their matrices."""

    op: Literal["transformer"] = "transformer"
    architecture: Architecture
    grid: tuple[Extent, Extent]

    def output_shape(self, inputs: list[Shape]) -> Shape:
        if len(inputs[0]) != 3:
            raise InputError("needs a picture")
        return (self.architecture.features,)

    def couple(self, coupling: Coupling, inputs: list[Spans], source: Shape) -> Spans:
        spans = coupling.start(self.name, self.architecture.features)
        coupling.fix(inputs[0] + spans)
        return spans

    def tensors(self, outputs: Axis, inputs: Axis, source: Shape) -> Iterator[TensorSpec]:
        patches = self.grid[0] * self.grid[1]
        for stage in range(self.architecture.depth + 1):
            for role, shape in self.architecture.stage_shapes(stage, source[0], patches).items():
                uses = (patches + bool(stage)) * role.endswith(("matrix", "filters"))
                rows = ((Segment(None, shape[0]),),)
                yield TensorSpec(self.name, role, rows, shape[1:], frozen=True, uses=uses)
