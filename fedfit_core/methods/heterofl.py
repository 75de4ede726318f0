"""Settings of `heterofl`, the baseline of nested slices with statistics for each size."""

from collections.abc import Sequence

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings
from fedfit_core.model.ladder import is_inside
from fedfit_core.model.layout import Layout
from fedfit_core.model.tensors import STATISTIC, TensorSpec, Widths, rung_tensor

SIZE_STATISTICS = "size_statistics"
"""The kind of tensor that holds all the batch-norm statistics of one size, end to end."""


def statistics_of(layout: Layout) -> list[TensorSpec]:
    return [spec for spec in layout.tensors.values() if spec.kind == STATISTIC and not spec.frozen]


def sizes_to_collect(layout: Layout, ladder: Sequence[Widths], own: Widths) -> dict[str, Widths]:
    """By tensor name. Smaller sizes count too, so that one which no device has gets statistics."""
    inside = {rung_tensor(rung): size for rung, size in enumerate(ladder) if is_inside(size, own)}
    return inside if statistics_of(layout) else {}


class HeteroFlSettings(TrainingSettings):
    mask_absent_classes: bool = Field(
        default=True, description="Shows the coordinator which classes each device has"
    )


METHOD = Method(
    HeteroFlSettings, default_model="cnn-bn", allows_stale_updates=True, needs_torch=False
)
