"""Settings of `fedfit`, the default method."""

from pydantic import Field, JsonValue

from fedfit_core.methods import Bits, Method, Schedule, TrainingSettings


class FedfitSettings(TrainingSettings):
    schedule: Schedule = "plateau"
    download_bits: Bits = 5
    upload_bits: Bits = 2
    filter_rate: float = Field(
        default=0.045,
        ge=0,
        le=1,
        description="An orthogonal step of standardised filters, over their norm; 0 is plain SGD",
    )
    smaller_sizes: bool = Field(default=True, description="Train one in each step, as well")
    distillation: float = Field(
        default=0.5, ge=0, le=1, description="The share that it learns from the larger size"
    )
    class_prior: bool = Field(default=True, description="Keep each device's label mix to itself")
    server_momentum: float = Field(default=0.7, ge=0, lt=1)
    rare_channel_floor: float = Field(
        default=0.5, gt=0, le=1, description="Of the mean change, in channels that few devices hold"
    )
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)

    @classmethod
    def defaults_for(cls, *, pretrained: bool, asynchronous: bool) -> dict[str, JsonValue]:
        defaults = super().defaults_for(pretrained=pretrained, asynchronous=asynchronous)
        if pretrained:
            defaults |= {"server_momentum": 0, "filter_rate": 0, "download_bits": 8}
        if asynchronous:
            # Late updates act as a momentum already.
            defaults["server_momentum"] = 0
        return defaults


METHOD = Method(FedfitSettings, allows_stale_updates=True)
