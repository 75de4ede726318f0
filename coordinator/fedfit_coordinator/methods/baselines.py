"""Server halves of the baselines and published methods. `lgmix` needs none of its own."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.formats.wire import Payload, TensorForm, check_variances
from fedfit_core.methods import TrainingSettings
from fedfit_core.methods.baselines import (
    LOGIT,
    SIZE_STATISTICS,
    THRESHOLD,
    AttendingSettings,
    FedMapSettings,
    HeteroFlSettings,
    SpaFlSettings,
    SubFedAvgSettings,
    logits_name,
    sizes_to_collect,
    statistics_of,
    threshold_forms,
    thresholds_name,
)
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.slicing import Selection, narrowed, overlap, top_channels, widened, widths_of
from fedfit_core.model.tensors import STATISTIC, Array, Arrays, Segment, TensorSpec, Widths

_COMMON_WIDTHS = "common_widths"

_NOISE = "noise"


class LocalServer(ServerHalf[TrainingSettings]):
    """It hands out the initial weights, and takes nothing back."""

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return {}

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        return state


class FedAvgServer(ServerHalf[TrainingSettings]):
    """Everyone trains the size of the smallest device seen so far."""

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        return self.sliced(state, overlap(widths, self._common(state)))

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        common, average = self._common(state), PartialAverage(self.layout)
        for update in updates:
            common = overlap(common, widths_of(update.payload.selection))
            average.add(update.payload.selection, update.payload.arrays, update.report.images)
        extras = {_COMMON_WIDTHS: np.array(list(common.values()), np.float32)}
        return SharedState(average.applied_to(state.weights), extras)

    def _common(self, state: SharedState) -> Widths:
        if _COMMON_WIDTHS not in state.extras:
            return self.layout.widths
        return dict(zip(self.layout.widths, map(int, state.extras[_COMMON_WIDTHS]), strict=True))


class FedDropServer(ServerHalf[TrainingSettings]):
    """Random channels for each device in each round."""

    is_nested = False

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        selection = {
            group: np.sort(rng.choice(full, widths[group], replace=False)).tolist()
            for group, full in self.layout.widths.items()
        }
        return self.sliced(state, selection)


class HeteroFlServer(ServerHalf[HeteroFlSettings]):
    """Nested slices share their weights, but not their statistics."""

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload = self.sliced(state, widths)
        own = next(iter(sizes_to_collect(self.layout, self.spec.ladder, widths)), None)
        if own in state.extras:
            payload.arrays.update(self._unpacked(state.extras[own], widths))
        return payload

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        head = self.spec.blueprint.head.name
        forms = {
            name: form._replace(may_mask=self.layout.tensors[name].node == head)
            for name, form in super().update_forms(selection).items()
            if form.kind != STATISTIC
        }
        sizes = sizes_to_collect(self.layout, self.spec.ladder, widths_of(selection))
        for name, size in sizes.items():
            length = sum(spec.shape(size)[0] for spec in statistics_of(self.layout))
            forms[name] = TensorForm(SIZE_STATISTICS, (length,))
        return forms

    def check(self, update: Payload, widths: Widths) -> None:
        super().check(update, widths)
        sizes = sizes_to_collect(self.layout, self.spec.ladder, widths_of(update.selection))
        for name, size in sizes.items():
            check_variances(self.layout, self._unpacked(update.arrays[name], size))

    def _unpacked(self, statistics: Array, widths: Widths) -> Arrays:
        specs = statistics_of(self.layout)
        parts = np.split(statistics, np.cumsum([spec.shape(widths)[0] for spec in specs])[:-1])
        return {spec.name: part for spec, part in zip(specs, parts, strict=True)}

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        average = PartialAverage(self.layout)
        sums: Arrays = {}
        images: Counter[str] = Counter()
        for update in updates:
            weights, statistics = update.payload.split_off(SIZE_STATISTICS)
            count = update.report.images
            average.add(weights.selection, weights.arrays, count, weights.masks)
            for name, values in statistics.items():
                sums[name] = sums.get(name, 0) + count * values
                images[name] += count
        collected = {name: total / np.float32(images[name]) for name, total in sums.items()}
        return SharedState(average.applied_to(state.weights), state.extras | collected)


class AttendingServer(ServerHalf[AttendingSettings]):
    """A wider slice to score once, and then the channels it kept."""

    is_nested = False

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        if previous is None:
            return self.sliced(state, widened(self.layout, widths, self.settings.scoring_width))
        # Matched by rank, a device's best channel is channel 0, whatever it was before.
        by_rank = self.settings.matching == "rank"
        return self.sliced(state, widths if by_rank else narrowed(previous, widths))


class FedMapServer(ServerHalf[FedMapSettings]):
    """A logit for each channel ranks them for any size."""

    is_nested = False

    def initial_state(self) -> SharedState:
        extras = {
            logits_name(g): np.zeros(full, np.float32) for g, full in self.layout.widths.items()
        }
        noise = np.array([self.settings.noise], np.float32)
        return SharedState(super().initial_state().weights, extras | {_NOISE: noise})

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        return self.sliced(state, top_channels(self._logits(state), widths))

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        logits = self._logits(state)
        noisy = {
            g: own + state.extras[_NOISE] * rng.gumbel(size=len(own)) for g, own in logits.items()
        }
        selection = top_channels(noisy, widened(self.layout, widths, self.settings.candidate_width))
        held = {logits_name(group): logits[group][kept] for group, kept in selection.items()}
        return self.sliced(state, selection).with_extras(held, LOGIT)

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        logits = {logits_name(g): TensorForm(LOGIT, (n,)) for g, n in widths_of(selection).items()}
        return super().update_forms(selection) | logits

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        # A group's logits lie along its channels as a bias does, so they average the same way.
        specs = [
            TensorSpec(g, "logits", ((Segment(g, 1),),), kind=LOGIT) for g in self.layout.widths
        ]
        tensors = {**self.layout.tensors, **{spec.name: spec for spec in specs}}
        average = PartialAverage(replace(self.layout, tensors=tensors))
        for update in updates:
            average.add(update.payload.selection, update.payload.arrays, update.report.images)
        logits = average.applied_to({spec.name: state.extras[spec.name] for spec in specs})
        noise = state.extras[_NOISE] * np.float32(self.settings.noise_fading)
        return SharedState(average.applied_to(state.weights), logits | {_NOISE: noise})

    def _logits(self, state: SharedState) -> Arrays:
        return {group: state.extras[logits_name(group)] for group in self.layout.widths}


class SpaFlServer(ServerHalf[SpaFlSettings]):
    """The plain mean of the thresholds. Weights never leave the devices."""

    is_nested = False

    def initial_state(self) -> SharedState:
        widths = self.layout.widths
        return SharedState(
            {}, {thresholds_name(g): np.zeros(widths[g], np.float32) for g in widths}
        )

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        """The selection only says how many units may live. Initial weights follow from the seed."""
        return Payload(widths).with_extras(state.extras, THRESHOLD)

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return threshold_forms(self.layout)

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        sums, count = {name: np.zeros_like(array) for name, array in state.extras.items()}, 0
        for update in updates:
            count += 1
            for name, thresholds in update.payload.arrays.items():
                sums[name] += thresholds
        return SharedState({}, {name: total / np.float32(count) for name, total in sums.items()})


class SubFedAvgServer(ServerHalf[SubFedAvgSettings]):
    """The unweighted partial average over personal sub-networks."""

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
