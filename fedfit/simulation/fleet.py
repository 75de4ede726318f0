"""A scenario's devices: who they are, how fast, and which images each has."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

import numpy as np

from edge_sdk.data.examples import Examples, Indices, LocalSamples, SampleArray, id_of
from fedfit.simulation.datasets import Dataset, load_dataset
from fedfit.simulation.scenario import Scenario, Tier
from fedfit.simulation.speed import Speed, speed_of
from fedfit.simulation.splits import Share, deal, with_drawn_test_set
from fedfit_core.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Member:
    number: int
    name: str
    tier: Tier
    speed: Speed
    is_latecomer: bool
    share: Share


@dataclass(frozen=True)
class Fleet:
    scenario: Scenario
    dataset: Dataset
    devices: list[Member]
    latecomers: list[Member]
    onlookers: list[Member]
    """One for each tier, with no training images and the whole test set."""

    def images_of(self, member: Member) -> LocalSamples | None:
        examples = self.dataset.examples(member.share.training)
        checksums = [zlib.crc32(image.data) for image in examples.pixels()]
        modality = self.scenario.data.modality()
        marked = modality.with_thumbnails(zip(examples.pixels(), repeat(0)), from_one_file=False)
        thumbnails = [thumbnail for *_, thumbnail in marked]
        ids = np.array(list(map(id_of, map(bytes.hex, thumbnails), checksums)), np.int64)
        examples = replace(examples, store=SampleArray(examples.pixels(), ids))
        if self.dataset.files is not None:
            files = self.dataset.files[member.share.training]
            _, firsts, own = np.unique(files, return_index=True, return_inverse=True)
            thumbnails = [thumbnails[first] for first in firsts[own]]
        return LocalSamples.split(examples, checksums, thumbnails) if checksums else None

    def sample(self, count: int) -> Examples:
        """Of the images that no device has, or if those are too few, of the first devices' own."""
        dealt = [rows for member in self.devices + self.latecomers for rows in member.share]
        if len(rows := np.setdiff1d(self.dataset.training, np.concatenate(dealt))) < count:
            rows = np.concatenate([member.share.training for member in self.devices])
        rng = np.random.default_rng([self.scenario.seed, 2])
        return self.dataset.examples(rng.permutation(rows)[:count])

    def checksum(self) -> int:
        """Changes with the images, their labels, their split and the devices' speeds."""
        value = zlib.crc32(self.dataset.labels.tobytes(), zlib.crc32(self.dataset.pixels.data))
        for member in self.devices + self.latecomers:
            rows = np.concatenate(member.share).tobytes()
            value = zlib.crc32(rows + repr(member.speed).encode(), value)
        return value


def build_fleet(scenario: Scenario, data_root: Path) -> Fleet:
    speeds = {}
    for index, tier in enumerate(scenario.tiers):
        try:
            speeds[tier.name] = speed_of(tier)
        except InputError as error:
            raise InputError(f"tiers.{index}.bench: {error}") from error
    dataset = load_dataset(scenario.data, data_root, by_folder=scenario.split.kind == "folder")
    places = list(_places(scenario))
    rng = np.random.default_rng(scenario.seed)
    if each := scenario.data.test_images_a_class:
        dataset = with_drawn_test_set(dataset, each, rng)
    names, late = [name for name, *_ in places], sum(is_late for *_, is_late in places)
    shares = deal(dataset, scenario.data, scenario.split, names, rng, late)
    members = [
        Member(number, name, tier, speeds[tier.name], is_late, share)
        for number, ((name, tier, is_late), share) in enumerate(zip(places, shares, strict=True))
    ]
    everything = Share(np.empty(0, np.int64), _whole_test_set(scenario, dataset, shares))
    onlookers = [
        Member(number, f"onlooker {number}", tier, speeds[tier.name], True, everything)
        for number, tier in enumerate(scenario.tiers, start=len(members))
    ]
    devices = [member for member in members if not member.is_latecomer]
    return Fleet(scenario, dataset, devices, members[len(devices) :], onlookers)


def _places(scenario: Scenario) -> Iterator[tuple[str, Tier, bool]]:
    for is_late in (False, True):
        for tier in scenario.tiers:
            members = tier.latecomers if is_late else tier.devices
            if isinstance(members, int):
                stem = f"{tier.name[:100]} latecomer" if is_late else tier.name[:100]
                members = tuple(f"{stem} {number + 1}" for number in range(members))
            yield from ((name, tier, is_late) for name in members)


def _whole_test_set(scenario: Scenario, dataset: Dataset, shares: list[Share]) -> Indices:
    if len(dataset.test) and not scenario.data.pool:
        return dataset.test
    return np.unique(np.concatenate([share.test for share in shares]))
