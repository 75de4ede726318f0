"""Settings of `heterofl`, the baseline of nested slices with statistics for each size."""

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings


class HeteroFlSettings(TrainingSettings):
    mask_absent_classes: bool = Field(
        default=True, description="Shows the coordinator which classes each device has"
    )


METHOD = Method(HeteroFlSettings, default_model="cnn-bn")
