"""Server half of `local`: it hands out the initial weights, and takes nothing back."""

from collections.abc import Iterable

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import TensorForm
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.slicing import Selection


class LocalServer(ServerHalf[TrainingSettings]):
    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return {}

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        return state
