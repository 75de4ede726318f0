"""Settings of `head`, which solves the classifier from summed features and takes no gradient."""

from pydantic import Field, JsonValue

from fedfit_core.formats.encodings import EXACT
from fedfit_core.messages.protocol import Learner
from fedfit_core.methods import Bits, Method, TrainingSettings
from fedfit_core.methods.statistics import require_solvable
from fedfit_core.model.blueprint import Blueprint
from fedfit_core.support.errors import InputError

CAUTION = 0.7
"""A factor on the solved logits. Their scale suits normal features, and real ones have outliers."""
UNTAUGHT_HANDICAP = 12
"""Such a class is never the answer, whatever a device adds for its own mix."""


class HeadSettings(TrainingSettings):
    min_steps: int = Field(default=1, ge=1, le=1)
    epochs: int = Field(default=1, ge=1, le=1)
    download_bits: Bits = 8

    @classmethod
    def defaults_for(cls, *, pretrained: bool, asynchronous: bool) -> dict[str, JsonValue]:
        # Rounding a backbone to 8 bits can cost many points on pictures unlike its own.
        return {"download_bits": EXACT} if pretrained else {}

    def learner_for(self, round_number: int, last_round: int | None) -> Learner:
        return Learner.STATISTICS

    @property
    def learners(self) -> frozenset[Learner]:
        return frozenset({Learner.STATISTICS})

    def check_model(self, blueprint: Blueprint) -> None:
        require_solvable(blueprint)
        if self.download_bits < self.serving_bits:
            raise InputError("sums must be of the weights that predict: give download_bits 8 or 32")


METHOD = Method(HeadSettings, allows_stale_updates=True, needs_torch=False, sums_securely=True)
