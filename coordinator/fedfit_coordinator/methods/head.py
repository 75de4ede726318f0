"""Server half of `head`: the body never changes, and each rung's head is solved afresh."""

from collections.abc import Iterable, Sequence

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_coordinator.methods.solving import HeadSolver
from fedfit_core.formats.wire import Payload, TensorForm
from fedfit_core.methods.head import HeadSettings
from fedfit_core.methods.sums import FIT, Fit, sums_forms
from fedfit_core.model.slicing import Selection, widths_of
from fedfit_core.model.tensors import Arrays, Widths

# Such a class is never the answer, whatever a device adds for its own mix.
_UNTAUGHT_HANDICAP = 12


class HeadServer(ServerHalf[HeadSettings]):
    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return sums_forms(self.spec, widths_of(selection))

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        solver = HeadSolver(self.spec, state.repairs)
        extras: Arrays = {}
        for update in updates:
            solver.add(update)
        for rung, (weight, bias, fit) in solver.heads(_UNTAUGHT_HANDICAP).items():
            parts = {"weight": weight, "bias": bias, **fit._asdict()}
            extras |= {f"rung{rung}/{name}": array for name, array in parts.items()}
        return SharedState(state.weights, extras)

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload, rung = self.sliced(state, widths), f"rung{self.spec.rung_around(widths)}"
        if f"{rung}/weight" not in state.extras:
            return payload
        for role in ("weight", "bias"):
            payload.arrays[f"{self.spec.blueprint.head.name}.{role}"] = state.extras[
                f"{rung}/{role}"
            ]
        return payload.with_extras(
            {name: state.extras[f"{rung}/{name}"] for name in Fit._fields}, FIT
        )

    def rounds_trained(
        self, state: SharedState, before: Sequence[int], rungs: Iterable[int]
    ) -> list[int]:
        """A rung is as good as any other for as long as some device's sums stand for it."""
        solved = (f"rung{rung}/weight" in state.extras for rung in range(len(before)))
        return [(max(before) + 1) * is_solved for is_solved in solved]
