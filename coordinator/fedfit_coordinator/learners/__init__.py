"""How a federation learns. Its settings give each round a learner, and this is where one is picked.

Fine-tuning from a solved head is statistics in the first and the last round, and gradients between.
"""

from collections.abc import Collection

from sqlalchemy import Connection

from fedfit_coordinator.aggregation import Aggregate, checked_result
from fedfit_coordinator.channels import channel_of
from fedfit_coordinator.learners.base import ServerLearner
from fedfit_coordinator.learners.gradients import Gradients
from fedfit_coordinator.learners.kept import KeptBatches, KeptStatistics, PrivateStatistics
from fedfit_coordinator.learners.statistics import Statistics
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.methods.head import PrivateHeadServer
from fedfit_coordinator.store.records import Federation, Round, SharedState
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Learner
from fedfit_core.methods import settings_of


def learner_of(spec: FederationSpec, name: str = Learner.GRADIENTS) -> ServerLearner:
    """Without a name, the one that owns the global model: gradients, if any round takes them."""
    half, channel = server_half(spec), channel_of(spec)
    if spec.privacy.epsilon:
        return PrivateStatistics(PrivateHeadServer(spec, half.settings), channel)
    if half.settings.has_frozen_backbone:
        return KeptBatches(half, channel)
    return Statistics(half, channel) if name == Learner.STATISTICS else Gradients(half, channel)


def all_learners(spec: FederationSpec) -> list[ServerLearner]:
    """Statistics first."""
    names = settings_of(spec).learners
    return [learner_of(spec, one) for one in reversed(Learner) if one in names]


def learner_to_run(federation: Federation, round_: Round, able: Collection[Learner]) -> Learner:
    """That of the schedule. A device that cannot afford it takes gradients, where those count."""
    settings = settings_of(federation.spec)
    scheduled = settings.learner_for(round_.number, federation.policy.rounds)
    has_choice = (
        Learner.GRADIENTS in settings.learners and channel_of(federation.spec).mixes_learners
    )
    return Learner.GRADIENTS if has_choice and scheduled not in able else scheduled


def aggregate(
    connection: Connection, federation: Federation, round_: Round, base: SharedState
) -> Aggregate:
    """A sealed round's result, which is the same each time.

    A head suits only the backbone that its statistics came from, so no step goes with one.
    """
    if isinstance(kept := learner_of(federation.spec), KeptStatistics):
        return kept.result(connection, federation, base)
    state, clipped, rungs = None, 0, list[int]()
    for learner in all_learners(federation.spec):
        collected = learner.collect(connection, federation, round_, base)
        state = state or learner.aggregate(federation.policy, base, collected)
        clipped, rungs = clipped + collected.clipped, rungs + collected.rungs
    return checked_result(federation.spec.layout, state or base, base, clipped, rungs)
