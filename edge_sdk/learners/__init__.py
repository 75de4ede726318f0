"""A learner owns what a device computes in a round, and what the coordinator keeps of that."""

from edge_sdk.learners.base import DeviceLearner
from edge_sdk.learners.gradients import Gradients
from edge_sdk.learners.standing import MaskedStatistics, PrivateStatistics, StandingStatistics
from edge_sdk.learners.statistics import Statistics
from edge_sdk.methods import device_half
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Learner


def learners_of(spec: FederationSpec) -> dict[Learner, DeviceLearner]:
    """Those that its tasks can name."""
    half = device_half(spec)
    statistics = Statistics
    if half.settings.has_frozen_backbone:
        statistics = MaskedStatistics if spec.privacy.secure_aggregation else StandingStatistics
        statistics = statistics if spec.privacy.epsilon is None else PrivateStatistics
    kinds = {Learner.GRADIENTS: Gradients, Learner.STATISTICS: statistics}
    return {name: kind(half) for name, kind in kinds.items() if name in half.settings.learners}


def main_learner(spec: FederationSpec) -> DeviceLearner:
    """The one that most rounds take. The device is sized for it, and keeps its updates by it."""
    return next(iter(learners_of(spec).values()))
