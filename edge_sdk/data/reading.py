"""Decode a source's images, and deal with the files that cannot be read."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from edge_sdk.data.archives import read_archive
from edge_sdk.data.sources import Source
from fedfit_core.classes import Labeller
from fedfit_core.errors import DataError
from fedfit_export.images import ImageShape, Pixels, decode_image

logger = logging.getLogger(__name__)


class MostlyUnreadableError(DataError):
    pass


def read_source(
    source: Source, shape: ImageShape, class_index: Labeller
) -> Iterator[tuple[Pixels, int]]:
    if source.label is None:
        yield from read_archive(source.path, shape, class_index)
    else:
        yield decode_image(source.path, shape), source.label


def refuse_if_mostly_broken(readable: int, skipped: Sequence[str]) -> None:
    if len(skipped) > readable:
        total = readable + len(skipped)
        raise MostlyUnreadableError(
            f"{len(skipped)} of {total} files are unreadable; the first: {skipped[0]}"
        )


def warn_of_skipped(problems: Iterable[str]) -> None:
    for problem in problems:
        logger.warning("skipped an image: %s", problem)
