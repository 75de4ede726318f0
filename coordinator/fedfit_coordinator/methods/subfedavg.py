"""Server half of `subfedavg`: the unweighted partial average over personal sub-networks."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload, TensorForm
from fedfit_core.methods.subfedavg import SubFedAvgSettings
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.slicing import Selection, narrowed
from fedfit_core.model.tensors import STATISTIC, Widths


class SubFedAvgServer(ServerHalf[SubFedAvgSettings]):
    is_nested = False

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        return self.sliced(state, narrowed(previous, widths) if previous else widths)

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return {
            name: form._replace(may_mask=True)
            for name, form in super().update_forms(selection).items()
            if form.kind != STATISTIC
        }

    def sum(self, updates: Iterable[Update]) -> PartialAverage:
        equal = (replace(u, report=u.report.model_copy(update={"images": 1})) for u in updates)
        return super().sum(equal)
