"""The first stage, which checks an update on arrival, and the check of a round's result."""

import math
from dataclasses import replace

import numpy as np

from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store.records import SharedState
from fedfit_coordinator.store.updates import CheckedUpdate
from fedfit_core.formats import wire
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.methods import method_named
from fedfit_core.methods.sums import SUMS
from fedfit_core.model.layout import Layout
from fedfit_core.model.tensors import MAX_MAGNITUDE, WEIGHT
from fedfit_core.support.errors import FormatError, Refusal, RefusedError
from fedfit_core.support.records import validating


def check_update(spec: FederationSpec, rung: int, base_version: int, body: bytes) -> CheckedUpdate:
    half, widths = server_half(spec), spec.ladder[rung]
    packed, facts = wire.read(body, half.size_limit(widths))
    wire.check_values(payload := packed.opened())
    with validating("its report", FormatError):
        report = UpdateReport.model_validate(facts)
    require_roster(spec, report)
    # Such a method's updates do not depend on the version.
    is_kept, size = method_named(spec.method).keeps_updates, 0.0
    if report.base_version != base_version and not is_kept:
        raise FormatError(f"it was trained from version {report.base_version}, not {base_version}")
    if report.repeats is not None:
        if payload.arrays or not is_kept:
            raise FormatError(
                "only an empty update can repeat one, and only where updates are kept"
            )
        packed = replace(packed, selection=widths)
    elif spec.privacy.secure_aggregation:
        if payload.arrays or not report.keys:
            raise FormatError("under secure aggregation, it holds public keys and no tensor")
        packed = replace(packed, selection=widths)
    else:
        half.check(payload, widths)
        is_sums = SUMS in payload.kinds.values()
        if half.settings.has_sums and is_sums == bool(report.steps):
            raise FormatError("sums take no steps, and changes take at least one")
        size = (
            half.check_sums(payload, report.images)
            if is_sums
            else change_size(spec.layout, payload)
        )
    return CheckedUpdate(packed, report, size, wire.digest_of(body), len(body))


def require_roster(spec: FederationSpec, report: UpdateReport) -> None:
    if report.roster_id != spec.roster_id:
        raise RefusedError(Refusal.ROUND_CLOSED, "an admin changed the classes")


def change_size(layout: Layout, payload: Payload) -> float:
    """The root mean square of the changes to trained values. It compares across model sizes."""
    changes = [array for name, array in payload.arrays.items() if _is_trained(layout, name)]
    squares = sum(float(np.vdot(array, array)) for array in changes)
    return math.sqrt(squares / max(1, sum(array.size for array in changes)))


def _is_trained(layout: Layout, name: str) -> bool:
    return name in layout.tensors and layout.tensors[name].kind == WEIGHT


def with_positive_variances(layout: Layout, state: SharedState, base: SharedState) -> SharedState:
    """A stale change can take a variance below zero. It then stays as it was."""
    mended = {
        name: np.where(array < 0, base.weights[name], array)
        for name, array in state.weights.items()
        if layout.tensors[name].role == "variance"
    }
    return replace(state, weights=state.weights | mended)


def flaw_in(state: SharedState) -> str | None:
    for name, array in (*state.weights.items(), *state.extras.items()):
        if not -MAX_MAGNITUDE <= array.min(initial=0) <= array.max(initial=0) <= MAX_MAGNITUDE:
            return f"{name!r} came out as NaN, or beyond {MAX_MAGNITUDE:g}"
    return None
