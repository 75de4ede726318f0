"""Server half of `head`: the backbone never changes, and each rung's head is solved afresh."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_coordinator.methods.solving import HeadSolver, SolvedHead
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.head import CAUTION, UNTAUGHT_HANDICAP, HeadSettings
from fedfit_core.methods.statistics import FIT, HeadStatistics
from fedfit_core.model.class_rows import ClassRows, head_tensors
from fedfit_core.model.tensors import Arrays, Widths, rung_tensor

_PARTS = ("weight", "bias", *HeadStatistics._fields)


class HeadServer(ServerHalf[HeadSettings]):
    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        solver = HeadSolver(self.spec, state.repairs, updates)
        heads = {rung: _cautious(head) for rung, head in solver.heads(UNTAUGHT_HANDICAP).items()}
        return SharedState(state.weights, _as_extras(heads))

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload = self.sliced(state, widths)
        if (head := _head_in(state.extras, self.spec.rung_around(widths))) is None:
            return payload
        payload.arrays.update(zip(head_tensors(self.spec.blueprint), head[:2], strict=True))
        return payload.with_extras(head.fit._asdict(), FIT)

    def carried_extras(self, extras: Arrays, rows: ClassRows) -> Arrays:
        heads = {}
        for rung in range(len(self.spec.ladder)):
            if head := _head_in(extras, rung):
                weight, bias, means, counts = map(rows.with_zeros, (*head[:2], *head.fit[:2]))
                if counts.any():
                    fit = head.fit._replace(means=means, counts=counts)
                    heads[rung] = SolvedHead.of(weight, bias, fit, UNTAUGHT_HANDICAP)
        return _as_extras(heads)

    def rounds_trained(
        self, state: SharedState, before: Sequence[int], rungs: Iterable[int]
    ) -> list[int]:
        """A rung is as good as any other for as long as some device's sums stand for it."""
        solved = (_head_in(state.extras, rung) is not None for rung in range(len(before)))
        return [(max(before) + 1) * is_solved for is_solved in solved]


def _cautious(head: SolvedHead) -> SolvedHead:
    scale, *others = head.fit.constants
    fit = head.fit._replace(constants=np.array([CAUTION * scale, *others], np.float32))
    return SolvedHead.of(CAUTION * head.weight, CAUTION * head.bias, fit, UNTAUGHT_HANDICAP)


def _as_extras(heads: Mapping[int, SolvedHead]) -> Arrays:
    return {
        rung_tensor(rung, name): array
        for rung, (weight, bias, fit) in heads.items()
        for name, array in zip(_PARTS, (weight, bias, *fit), strict=True)
    }


def _head_in(extras: Arrays, rung: int) -> SolvedHead | None:
    if rung_tensor(rung, _PARTS[0]) not in extras:
        return None
    weight, bias, *fit = (extras[rung_tensor(rung, name)] for name in _PARTS)
    return SolvedHead(weight, bias, HeadStatistics(*fit))
