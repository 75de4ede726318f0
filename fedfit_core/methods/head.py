"""Settings of `head`, which solves the classifier from statistics and takes no gradient."""

from pydantic import Field, JsonValue

from fedfit_core.messages.protocol import Learner
from fedfit_core.methods import Method, TrainingSettings
from fedfit_core.methods.statistics import require_solvable
from fedfit_core.model.blueprint import Blueprint


class HeadSettings(TrainingSettings):
    min_steps: int = Field(default=1, ge=1, le=1)
    epochs: int = Field(default=1, ge=1, le=1)

    @classmethod
    def defaults_for(cls, *, pretrained: bool, asynchronous: bool) -> dict[str, JsonValue]:
        return {}

    def learner_for(self, round_number: int, last_round: int | None) -> Learner:
        return Learner.STATISTICS

    @property
    def learners(self) -> frozenset[Learner]:
        return frozenset({Learner.STATISTICS})

    def check_model(self, blueprint: Blueprint) -> None:
        require_solvable(blueprint)


METHOD = Method(HeadSettings, allows_stale_updates=True, needs_torch=False, sums_securely=True)
