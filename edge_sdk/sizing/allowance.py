"""The memory and threads that the SDK takes: the app's budget, or a considerate share."""

import math
from dataclasses import dataclass

from edge_sdk.budget import MEGABYTE, Budget
from edge_sdk.sizing.costs import round_up
from fedfit_core.errors import BudgetError
from fedfit_core.layout import Layout, Widths
from fedfit_core.protocol import DeviceProfile

SDK_BYTES = 95 * MEGABYTE
"""What the SDK's libraries hold in the app's process, Python included."""

# The app holds a model's bytes a few times over: as a download, an update and a session.
_APP_COPIES = 4

# Real rounds peak a little above a rehearsal, as the heap fragments.
MEMORY_MARGIN = 1.04

# Torch alone needs most of this, so half of a smaller device would rule training out.
_ENOUGH_TO_TRAIN = 512 * MEGABYTE


def thread_allowance(budget: Budget, profile: DeviceProfile) -> int:
    """By default half of the cores. Small models gain little beyond four."""
    return min(int(budget.threads or min(4, max(1, profile.cores // 2))), profile.cores)


@dataclass(frozen=True)
class MemoryAllowance:
    total_bytes: float
    layout: Layout

    @classmethod
    def of(cls, budget: Budget, profile: DeviceProfile, layout: Layout) -> "MemoryAllowance":
        if budget.memory_mb is not None:
            return cls(min(budget.memory_mb * MEGABYTE, profile.memory_bytes), layout)
        half = min(profile.memory_bytes / 2, profile.available_memory_bytes + SDK_BYTES)
        return cls(max(half, min(_ENOUGH_TO_TRAIN, 0.9 * profile.memory_bytes)), layout)

    def needed(self, worker_bytes: float, in_app: Widths) -> float:
        model_bytes = 4 * self.layout.parameters(in_app)
        return SDK_BYTES + _APP_COPIES * model_bytes + MEMORY_MARGIN * worker_bytes

    def breach(self, worker_bytes: float, in_app: Widths) -> BudgetError | None:
        needed = self.needed(worker_bytes, in_app)
        if needed <= self.total_bytes:
            return None
        # Two percent on top, so that the suggestion survives the next measurement.
        smallest = math.ceil(round_up(1.02 * needed / MEGABYTE))
        return BudgetError("memory_mb", round(self.total_bytes / MEGABYTE, 1), smallest)
