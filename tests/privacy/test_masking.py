"""The masks alone: what they add up to, and what a device refuses."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedfit_core.creation import NewFederation
from fedfit_core.formats import wire
from fedfit_core.messages.groups import GroupMember, GroupPlan
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.slicing import tensor_index
from fedfit_core.privacy import shamir
from fedfit_core.privacy.mask_layout import MaskLayout
from fedfit_core.privacy.masking import Masker, unmasked_sums
from fedfit_core.support.errors import FormatError, InputError
from tests.support.random_blueprints import blueprints

SMALL = NewFederation(name="f", classes=("a", "b"), image_size=8).to_spec()


class Group:
    def __init__(self, spec, rungs):
        self.spec, rng = spec, np.random.default_rng(0)
        self.maskers = [Masker(bytes([place]) * 32) for place in range(len(rungs))]
        members = [
            GroupMember(keys=one.public_keys, rung=rung, images=2 ** (place % 3))
            for place, (one, rung) in enumerate(zip(self.maskers, rungs, strict=True))
        ]
        limits = dict.fromkeys(spec.layout.tensors, 1.0)
        self.shells = MaskLayout(spec, GroupPlan(members=members, is_sums=False, limits=limits))
        self.updates = []
        for rung in rungs:
            forms = wire.change_forms(spec.layout, spec.ladder[rung])
            arrays = {n: np.float32(rng.uniform(-1, 1, one.shape)) for n, one in forms.items()}
            self.updates.append(wire.Payload.of(spec.layout, spec.ladder[rung], arrays))
        self.plain = [self.shells.encode(p, one, 3.0, rng) for p, one in enumerate(self.updates)]
        self.shares = [one.shares(self.shells) for one in self.maskers]

    def revealed(self, place, sharers, survivors):
        size = self.shells.share_bytes
        inbox = [self.shares[sender][place * size :][:size] for sender in sharers]
        return self.maskers[place].revealed(self.shells, sharers, survivors, inbox)

    def sums(self, sharers, survivors, helpers):
        uploads = [
            (p, self.maskers[p].masked(self.shells, sharers, self.plain[p])) for p in survivors
        ]
        revealed = {place: self.revealed(place, sharers, survivors) for place in helpers}
        return unmasked_sums(self.shells, sharers, survivors, uploads, revealed)

    def check(self, sums, survivors):
        for shell in range(len(self.shells.sizes)):
            held = [self.plain[place][shell] for place in survivors if shell in self.plain[place]]
            assert (shell in sums) == (len(held) >= 3)
            if shell in sums:
                assert np.array_equal(sums[shell], np.sum(held, axis=0, dtype=self.shells.word))


@settings(max_examples=15)
@given(blueprints(), st.lists(st.integers(0, 5), min_size=3, max_size=7))
def test_the_sum_is_exact_and_its_mean_is_the_partial_average_for_any_ladder(blueprint, rungs):
    classes = [str(number) for number in range(blueprint.head.channels)]
    try:
        spec = NewFederation(name="f", classes=classes, blueprint=blueprint).to_spec()
    except (InputError, ValueError):
        spec = SMALL
    group = Group(spec, [rung % len(spec.ladder) for rung in rungs])
    everyone = list(range(len(rungs)))
    group.check(sums := group.sums(everyone, everyone, everyone), everyone)
    total, expected = group.shells.decode(sums, everyone), PartialAverage(spec.layout)
    for member, update in zip(group.shells.plan.members, group.updates, strict=True):
        expected.add(update.selection, update.arrays, member.images)
    for name, mean in total.payload.arrays.items():
        part = tensor_index(spec.layout.tensors[name], total.payload.selection, spec.layout.widths)
        np.testing.assert_allclose(mean, expected.take_mean(name)[part], atol=2e-3)
    assert total.loss == pytest.approx(3, abs=0.01)


def test_whoever_vanishes_in_whichever_phase_the_sum_is_exact_or_withheld():
    group, outcomes = Group(SMALL, [4, 4, 4, 5, 5]), set()
    for stays_until in itertools.product(range(4), repeat=5):
        sharers, survivors, helpers = (
            [place for place, last in enumerate(stays_until) if last > phase] for phase in range(3)
        )
        if len(helpers) >= 4:
            group.check(sums := group.sums(sharers, survivors, helpers), survivors)
            outcomes.add(len(sums))
        elif len(survivors) == 3 and sharers == survivors == helpers:
            with pytest.raises(FormatError, match="too few"):
                group.sums(sharers, survivors, helpers)
    assert outcomes == {1, 2}


def test_a_shell_that_loses_its_third_holder_is_neither_sent_nor_opened():
    group, everyone, rest = Group(SMALL, [4, 4, 4, 5, 5, 5]), [0, 1, 2, 3, 4, 5], [0, 1, 3, 4, 5]
    whole, inner = (
        group.maskers[0].masked(group.shells, who, group.plain[0]) for who in (everyone, rest)
    )
    assert len(inner) == 2 * group.shells.sizes[1] < len(whole)
    # The shares are of another seed, from which the outer shell's cannot be derived.
    assert group.revealed(1, everyone, rest)[:16] != group.revealed(1, everyone, everyone)[:16]
    assert list(group.sums(everyone, rest, rest)) == [1]


def test_shares_from_another_plan_and_spoiled_uploads_are_noticed():
    group, other = Group(SMALL, [5, 5, 5]), Group(SMALL, [4, 5, 5])
    sums = group.sums([0, 1, 2], [0, 1, 2], [0, 1, 2])
    sums[0] += 1
    with pytest.raises(FormatError, match="did not cancel"):
        group.shells.decode(sums, [0, 1, 2])
    group.shares[0] = other.shares[0]
    with pytest.raises(FormatError, match="cannot be read"):
        group.revealed(1, [0, 1, 2], [0, 1, 2])


@given(st.binary(min_size=1, max_size=64), st.integers(3, 32), st.randoms())
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, count, rng):
    threshold, secret = rng.randint(2, count), secret + bytes(16)
    shares = dict(rng.sample(list(enumerate(shamir.split(secret, threshold, count))), threshold))
    assert shamir.combine(shares) == secret
    shares.popitem()
    assert shamir.combine(shares) != secret
