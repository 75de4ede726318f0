"""Model sizes: aligned widths, the largest that meet a limit, and a federation's ladder."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from fedfit_core.model.layout import Layout
from fedfit_core.model.operations import Side
from fedfit_core.model.tensors import Widths
from fedfit_core.support.records import StrictRecord

HALVING = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
"""The usual ladder, in shares of the full model's MACs."""


class Rung(StrictRecord):
    widths: dict[str, int]
    side: Side
    """The rows of pixels that it works on."""


def allowed_widths(full: int) -> list[int]:
    """Blocks of 8, and of 4 below 16: vector kernels are slower on anything else."""
    return [width for width in (4, 8, 12, *range(16, full, 8)) if width < full] + [full]


def nested_sizes(layout: Layout, outer: Widths, inner: Widths | None = None) -> list[Widths]:
    """Sizes from `inner`, or the smallest, up to `outer`, each one block above the last.

    The group that stays narrowest for its full width grows first, so all shrink about evenly.
    """
    inner = inner or {group: min(allowed_widths(width)) for group, width in outer.items()}
    steps = [
        (width / full, group, width)
        for group, full in layout.widths.items()
        for width in {*allowed_widths(full), outer[group]}
        if inner[group] < width <= outer[group]
    ]
    sizes = [inner]
    for _, group, width in sorted(steps, key=lambda step: step[0]):
        sizes.append({**sizes[-1], group: width})
    return sizes


def largest_fitting(sizes: Sequence[Widths], fits: Callable[[Widths], bool]) -> Widths | None:
    """Bisect sizes that run from small to large, as `fits` may take a measurement."""
    count = bisect_left(sizes, True, key=lambda widths: not fits(widths))
    return sizes[count - 1] if count else None


def widths_for_macs(layout: Layout, macs: float, within: Widths | None = None) -> Widths | None:
    """The largest aligned widths within a MAC limit, or None if even the smallest cost more."""
    within = within or layout.widths
    widths = largest_fitting(nested_sizes(layout, within), lambda size: layout.macs(size) <= macs)
    if widths is None:
        return None
    # The next step was too dear, but another group's may still fit.
    shares = {group: width / layout.widths[group] for group, width in widths.items()}
    for group in sorted(shares, key=shares.__getitem__):
        options = allowed_widths(layout.widths[group])
        wider = [width for width in options if widths[group] < width <= within[group]]
        if wider and layout.macs(grown := {**widths, group: wider[0]}) <= macs:
            widths = grown
    return widths


def build_ladder(layout: Layout, shares: Sequence[float] = HALVING) -> list[dict[str, int]]:
    """Rung 0 is the full model. Each further rung lies inside the one before it."""
    ladder = [dict(layout.widths)]
    for share in sorted(shares, reverse=True):
        widths = widths_for_macs(layout, share * layout.macs(), within=ladder[-1])
        # A narrow model runs out of channels first, and ends on its smallest size.
        widths = widths or nested_sizes(layout, layout.widths)[0]
        if widths != ladder[-1]:
            ladder.append(dict(widths))
    return ladder


def is_inside(inner: Widths, outer: Widths) -> bool:
    return all(width <= outer[group] for group, width in inner.items())


def overlap(one: Widths, other: Widths) -> dict[str, int]:
    return {group: min(width, other[group]) for group, width in one.items()}


def widened(layout: Layout, widths: Widths, factor: float) -> dict[str, int]:
    """The next aligned widths from `factor` times these, up to the full model's."""
    return {
        group: next((w for w in allowed_widths(full) if w >= factor * widths[group]), full)
        for group, full in layout.widths.items()
    }
