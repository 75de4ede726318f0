"""Server half of `fedfit`: Nesterov momentum on the partial average of the devices' changes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedfit_coordinator.methods import ServerHalf, SharedState
from fedfit_coordinator.methods.solving import MOST_PAIRS, Totals
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.batches import Batches
from fedfit_core.methods.fedfit import FedfitSettings
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.blueprint import Model
from fedfit_core.model.class_rows import ClassRows
from fedfit_core.model.folding import blended
from fedfit_core.model.layers import BatchNorm, ImageNorm
from fedfit_core.model.slicing import Selection, widths_of
from fedfit_core.model.tensors import WEIGHT, Array, Arrays, Widths, rung_tensor

_USUAL_IMAGES, _IMAGES_BY_RUNG, _SOLVED_FROM = "usual_images", "images_by_rung", "solved_from"
# A size that this share of the images trains is served as it is.
_TRUSTED_SHARE = 0.45
_NOTABLY_MORE = 1.2
_FULL_STEP_SHARE = 0.5
_FADING = 0.98


class FedfitServer(ServerHalf[FedfitSettings]):
    offers_alike = True

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        payload, rung = self.sliced(state, widths), self.spec.rung_around(widths)
        for name in self._head_tensors():
            payload.arrays[name] += state.extras.get(rung_tensor(rung, name), 0)
        return payload

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        """Channels that few devices train lean to their classes, and make a large size worse."""
        payload = self.offer(state, widths, None, np.random.default_rng(0))
        rung, held = self.spec.rung_around(widths), state.extras.get(_IMAGES_BY_RUNG)
        if held is None or not held[rung] or (share := held[rung] / held[-1]) >= _TRUSTED_SHARE:
            return payload
        smaller = self.spec.ladder[int(np.argmax(held > _NOTABLY_MORE * held[rung]))]
        own, other = (
            Model(self.spec.blueprint_at(widths_of(one.selection)), one.arrays)
            for one in (payload, self.serve(state, smaller))
        )
        return replace(payload, arrays=blended(own, other, (share / _TRUSTED_SHARE) ** 1.5))

    def step(self, state: SharedState, total: PartialAverage) -> SharedState:
        images = total.weight
        # A round of far fewer images than usual moves the model less, or one small device that
        # is left alone would undo what the others taught it.
        usual = state.extras[_USUAL_IMAGES].item() if _USUAL_IMAGES in state.extras else images
        reach = np.float32(min(1, images / (_FULL_STEP_SHARE * usual)))
        usual = max(images, _FADING * usual)
        weights: Arrays = dict(state.weights)
        extras = self.at_rest(state).extras | {_USUAL_IMAGES: np.array([usual], np.float32)}
        if self._blends:
            earlier = _FADING * extras.get(_IMAGES_BY_RUNG, 0)
            extras[_IMAGES_BY_RUNG] = (
                np.array(list(map(total.weight_holding, self.spec.ladder)), np.float32) + earlier
            )
        momentum = np.float32(self.settings.server_momentum)
        for name, spec in self.layout.tensors.items():
            if spec.frozen:
                continue
            step = total.take_mean(name)
            if spec.kind == WEIGHT:
                # The mean of a few devices is noisier, and leans to their classes.
                step *= np.sqrt(total.weight_of(name) / images).clip(
                    self.settings.rare_channel_floor
                )
            # Momentum would overshoot a statistic, and could make a variance negative.
            if spec.kind == WEIGHT and momentum:
                before = state.extras.get(name, np.zeros(1, np.float32))
                extras[name] = velocity = step + momentum * before
                if reach < 1:
                    # Or later rounds would carry all of a small one's change after all.
                    extras[name] = np.asarray(before + reach * (velocity - before), np.float32)
                # Nesterov's form: devices train from where the momentum is about to lead.
                step += momentum * velocity
            step *= reach * total.held(name)
            weights[name] = np.add(step, state.weights[name], out=step)
            if spec.scale_free and self.settings.filter_rate:
                # Steps are a share of the norm, which would otherwise grow without end.
                shrinking = _norm_ratio(state.weights[name], weights[name], total.held(name))
                for array in (weights[name], *([extras[name]] if momentum else [])):
                    array *= shrinking
        return SharedState(weights, extras)

    def at_rest(self, state: SharedState) -> SharedState:
        rest = {name: value for name, value in state.extras.items() if name not in state.weights}
        return SharedState(state.weights, rest)

    def carried_extras(self, extras: Arrays, rows: ClassRows) -> Arrays:
        carried = super().carried_extras(extras, rows)
        if _SOLVED_FROM in extras:
            carried[_SOLVED_FROM] = rows.with_zeros(extras[_SOLVED_FROM])
        return carried

    @property
    def _blends(self) -> bool:
        """Batch-norm statistics and repairs would not suit the blend."""
        spec = self.spec
        has_norms = any(isinstance(node, BatchNorm | ImageNorm) for node in spec.blueprint.nodes)
        return self.settings.blend_rare_sizes and not (has_norms or spec.origin.repaired)

    def _head_tensors(self) -> list[str]:
        head = self.spec.blueprint.head.name
        return [name for name, spec in self.layout.tensors.items() if spec.node == head]

    def solve(self, state: SharedState, updates: Iterable[Batches]) -> SharedState | None:
        """A head is kept as what it adds to its rung's slice, so changes still reach every size."""
        totals, pairs = Totals(), dict[int, list[Batches]]()
        for batches in updates:
            totals.add(batches)
            for rung in batches.means:
                if room := MOST_PAIRS - sum(len(one.labels) for one in pairs.get(rung, ())):
                    pairs.setdefault(rung, []).append(batches.only(slice(room)))
        counts, earlier = totals.counts(self.spec), state.extras.get(_SOLVED_FROM, np.zeros(1))
        if not counts.any():
            return None
        # A last round that most devices miss must not undo what they taught.
        usual = max(earlier.sum(), state.extras.get(_USUAL_IMAGES, np.zeros(1)).item())
        if counts.sum() < _FULL_STEP_SHARE * usual or ((earlier > 0) & (counts == 0)).any():
            return None
        extras = state.extras | {_SOLVED_FROM: counts.astype(np.float32)}
        for rung, (*solved, _) in totals.heads(self.spec, pairs.__getitem__, {}, 1).items():
            sliced = self.sliced(state, self.spec.ladder[rung]).arrays
            for name, array in zip(self._head_tensors(), solved, strict=True):
                extras[rung_tensor(rung, name)] = array - sliced[name]
        return SharedState(state.weights, extras)


def _norm_ratio(before: Array, after: Array, held: NDArray[np.bool_]) -> Array:
    """Over the held part, and 1 elsewhere: channels that nobody trains must not fade."""
    old, new = (np.linalg.norm(array * held) for array in (before, after))
    return np.where(held, old / (new or 1), 1).astype(np.float32)
