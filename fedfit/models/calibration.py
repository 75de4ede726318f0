"""The samples on which a pre-trained model's channels are ranked. They stay on this machine."""

import itertools
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_sdk.data.examples import UNLABELLED, Examples
from edge_sdk.data.given import DataLike, as_path
from edge_sdk.data.location import Remarks
from edge_sdk.data.sources import list_sources, read_source, refuse_if_mostly_broken
from fedfit_core.model.blueprint import ImageFormat
from fedfit_core.support.errors import DataError
from fedfit_export.inputs import Modality, modality_of
from fedfit_export.inputs.samples import Samples

MOST_SAMPLES = 256


def load_calibration(data: DataLike, modality: Modality) -> Examples:
    """An even sample. Labels and folder names do not matter."""

    def ignore(_: object) -> int:
        return UNLABELLED

    samples, skipped, rng = list[Samples](), list[str](), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        sources = list_sources(
            as_path(data, Path(folder) / "given.npz", replace(modality), ignore, lambda *_: None),
            ignore,
            is_sample=modality.may_be_sample,
        )
        seen = itertools.count()
        for index in rng.permutation(len(sources)):
            try:
                for pixels, _ in read_source(sources[index], modality, ignore):
                    # An archive's length is not known yet, so later samples replace earlier ones.
                    if (number := next(seen)) < MOST_SAMPLES:
                        samples.append(pixels)
                    elif (place := rng.integers(number + 1)) < MOST_SAMPLES:
                        samples[place] = pixels
            except DataError as error:
                if sources[index].label is None:
                    raise
                skipped.append(str(error))
            # One recording alone may fill it.
            if len(samples) == MOST_SAMPLES and not modality.cuts_windows:
                break
    refuse_if_mostly_broken(len(samples), skipped)
    if not samples:
        raise DataError("there are no calibration images there")
    Remarks(skipped, modality.warnings_for(len(samples))).log()
    return unlabelled(samples)


def topped_up(samples: Examples, image: ImageFormat, count: int) -> Examples:
    """With variants of the given ones. Late layers need hundreds of samples."""
    rng, given = np.random.default_rng(0), samples.sample(count).pixels()
    variant = modality_of(image).variant
    originals = itertools.islice(itertools.cycle(given), count - len(given))
    return unlabelled([*given, *(variant(one, rng) for one in originals)])


def unlabelled(samples: Iterable[Samples]) -> Examples:
    batch = np.stack(list(samples))
    return Examples.of(batch, np.full(len(batch), UNLABELLED))
