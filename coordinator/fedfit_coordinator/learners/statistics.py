"""Devices sum their features, and each rung's head is solved from those statistics."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.aggregation import Aggregate, checked_result
from fedfit_coordinator.channels.plain import Collected
from fedfit_coordinator.learners.base import BackboneOf, ServerLearner
from fedfit_coordinator.store import devices, updates, versions
from fedfit_coordinator.store.records import Arrival, Device, Federation, Round, SharedState, Update
from fedfit_core.formats import wire
from fedfit_core.formats.wire import Payload, TensorForm
from fedfit_core.messages.protocol import Learner, UpdateReport
from fedfit_core.methods.directions import CLASS_SUMS, noisy_forms
from fedfit_core.methods.statistics import FeatureStatistics, summed_rungs, sums_forms
from fedfit_core.model.class_rows import ClassRows
from fedfit_core.model.slicing import check_selection
from fedfit_core.model.tensors import Arrays, Widths
from fedfit_core.options import Policy
from fedfit_core.support.errors import FormatError, Refusal, RefusedError


class Statistics(ServerLearner):
    """Of a backbone that gradients change in other rounds, so they count in one round only."""

    name, has_scale = Learner.STATISTICS, False

    def task_backbones(self, rung: int) -> list[BackboneOf]:
        smaller = map(BackboneOf, range(rung + 1, len(self.spec.ladder)))
        return [*(self.served_backbones(rung) or [BackboneOf(rung, is_served=False)]), *smaller]

    def size_limit(self, widths: Widths) -> int:
        return wire.MAX_HEADER_BYTES + wire.size_of(self._forms(widths))

    def _forms(self, widths: Widths) -> dict[str, TensorForm]:
        return sums_forms(self.spec, widths)

    def _check_tensors(self, payload: Payload, report: UpdateReport, widths: Widths) -> float:
        check_selection(payload.selection, within=widths)
        wire.check_tensors(payload, self._forms(widths))
        if report.steps:
            raise FormatError("sums take no steps")
        return self._size_of(payload.arrays, report.images)

    def _size_of(self, arrays: Arrays, images: int) -> float:
        """The root mean square of the features, at the rung where that is largest."""
        sizes, counts = [], None
        for rung in summed_rungs(arrays, len(self.spec.ladder)):
            (sums := FeatureStatistics.unpack(arrays, rung)).check(images)
            if counts is not None and not np.array_equal(counts, sums.counts):
                raise FormatError("its rungs count different images")
            counts = sums.counts
            sizes.append(np.sqrt(max(0, sums.moments.diagonal().mean()) / sums.images))
        return float(max(sizes))

    @np.errstate(all="ignore")
    def aggregate(
        self, policy: Policy, base: SharedState, collected: Collected
    ) -> SharedState | None:
        return self.half.solve(base, self._for_todays_classes(collected))

    def _for_todays_classes(self, collected: Collected) -> Iterator[Update]:
        for update in collected.read(None):
            if update.class_numbers is None:
                yield update
                continue
            rows = ClassRows(update.class_numbers, self.spec.class_index.numbers)
            if arrays := self._carried(update.payload.arrays, rows):
                yield replace(update, payload=replace(update.payload, arrays=arrays))

    def _carried(self, arrays: Arrays, rows: ClassRows) -> Arrays:
        """Empty if they hold only classes that are gone."""
        carried: Arrays = {}
        for rung in summed_rungs(arrays, len(self.spec.ladder)):
            if not (sums := FeatureStatistics.unpack(arrays, rung).carried(rows)).images:
                return {}
            carried |= sums.pack(rung)
        return carried


class KeptStatistics(Statistics):
    """Of a frozen backbone. They never go out of date, so each version is made from all of them."""

    def served_backbones(self, rung: int) -> list[BackboneOf]:
        return [BackboneOf(rung)]

    def _check_report(self, payload: Payload, report: UpdateReport, base_version: int) -> None:
        if report.repeats is not None and payload.arrays:
            raise FormatError("only an empty update can repeat one")

    def keep(self, connection: Connection, arrival: Arrival) -> None:
        if (repeats := arrival.checked.report.repeats) is not None:
            kept = self.kept_digest(connection, arrival.device)
            if not self.channel.can_repeat(repeats, kept):
                raise RefusedError(Refusal.CONFLICT, "the update that it repeats is not here")
        super().keep(connection, arrival)

    def kept_digest(self, connection: Connection, device: Device) -> str | None:
        return self.channel.kept_digest(connection, device)

    def count_resting(self, connection: Connection, round_: Round, now: float) -> int:
        return updates.count_resting(connection, round_, now)

    def withdraw(
        self, connection: Connection, federation: Federation, device_id: int
    ) -> Aggregate | None:
        """What went into a masked sum is not kept apart, and stays."""
        if not updates.standing_digest(connection, federation.id, device_id):
            return None
        updates.drop_tensors_of(connection, device_id)
        base = versions.load(connection, versions.latest(connection, federation))
        kept = self.collect(connection, federation, None, base)
        state = self.aggregate(federation.policy, base, kept)
        return checked_result(self.spec.layout, state or base, base, kept.clipped, kept.rungs)

    def drop_old_payloads(self, connection: Connection, federation: Federation) -> None:
        updates.drop_replaced_tensors(connection, federation.id)

    def why_no_rollback(self) -> str | None:
        return (
            "makes each version afresh, so a rollback would not last: "
            "revoke or erase the device whose photos should not count"
        )

    def collect(
        self,
        connection: Connection,
        federation: Federation,
        round_: Round | None,
        base: SharedState,
    ) -> Collected:
        return self.channel.collect_kept(connection, federation, self._bounds(federation, base))

    @np.errstate(all="ignore")
    def aggregate(
        self, policy: Policy, base: SharedState, collected: Collected
    ) -> SharedState | None:
        return self.half.aggregate(base, self._for_todays_classes(collected))


class PrivateStatistics(KeptStatistics):
    """Under differential privacy: one noisy sum for each class, which serves every rung."""

    def task_backbones(self, rung: int) -> list[BackboneOf]:
        return self.served_backbones(rung)

    def _forms(self, widths: Widths) -> dict[str, TensorForm]:
        return noisy_forms(self.spec)

    def _size_of(self, arrays: Arrays, images: int) -> float:
        """Noise can make any sums, so only their size can be judged."""
        return float(np.sqrt(np.square(arrays[CLASS_SUMS], dtype=np.float64).mean()))

    def _carried(self, arrays: Arrays, rows: ClassRows) -> Arrays:
        return self.half.carried_extras(arrays, rows)

    def keep(self, connection: Connection, arrival: Arrival) -> None:
        super().keep(connection, arrival)
        devices.record_spending(connection, arrival.device.id, self.spec.privacy.epsilon)

    def mean_loss(self, connection: Connection, round_: Round) -> None:
        """Devices withhold theirs, and report zero."""

    def spending(self, connection: Connection, federation_id: int) -> tuple[float, int]:
        return devices.spending(connection, federation_id)
