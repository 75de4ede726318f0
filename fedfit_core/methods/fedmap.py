"""Settings of `fedmap`, which learns which channels suit each size by probing."""

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings

LOGIT = "logit"
"""The kind of tensor that ranks a group's channels."""


def logits_name(group: str) -> str:
    return f"{group}.logits"


class FedMapSettings(TrainingSettings):
    candidate_width: float = Field(
        default=1.25, ge=1, le=1000, description="How many times its own width a device probes"
    )
    probe_steps: int = Field(default=8, ge=1, le=10_000)
    probe_rate: float = Field(default=5.0, gt=0, le=1000)
    width_penalty: float = Field(default=1.0, ge=0, le=1000)
    noise: float = Field(default=0.3, ge=0, le=100, description="Gumbel scale in the first round")
    noise_fading: float = Field(default=0.9, ge=0, le=1, description="Its factor for each round")


METHOD = Method(FedMapSettings, keeps_rungs=False)
