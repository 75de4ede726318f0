"""Server half of `local`: it hands out the initial weights, and takes nothing back."""

from collections.abc import Iterable

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.layout import Widths
from fedfit_core.methods import TrainingSettings
from fedfit_core.slicing import check_selection
from fedfit_core.wire import Payload, check_tensors


class LocalServer(ServerHalf[TrainingSettings]):
    def check(self, update: Payload, widths: Widths) -> None:
        check_selection(update.selection, within=widths)
        check_tensors(update, {})

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        return state
