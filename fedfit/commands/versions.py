import argparse
from collections.abc import Iterable

from fedfit.commands._admin import connect, report
from fedfit.terminal import format_share, say, say_table
from fedfit_core.admin import VersionStatus


def run(arguments: argparse.Namespace) -> None:
    found = connect(arguments).versions(arguments.name, limit=arguments.limit or None)
    report(arguments, found, _show)


def _show(versions: list[VersionStatus]) -> None:
    rungs = sorted(
        {one.rung for version in versions for one in version.accuracy if one.validation is not None}
    )

    def row(version: VersionStatus) -> tuple[object, ...]:
        scores = {one.rung: one.validation for one in version.accuracy}
        return (
            version.number,
            "pinned" if version.pinned else "kept" if version.kept else "",
            version.round,
            _pooled((one.hold_out_before, one.images_before) for one in version.accuracy),
            _pooled((one.hold_out_after, one.images_after) for one in version.accuracy),
            *(format_share(scores.get(rung)) for rung in rungs),
            "" if version.rollback_of is None else f"rollback to {version.rollback_of}",
        )

    headings = ("version", "weights", "round", "shared", "personal")
    by_rung = (f"rung {rung}" for rung in rungs)
    say_table((*headings, *by_rung, ""), map(row, versions), left=2, remark=True)
    say("\n'shared' and 'personal' are on devices' hold-outs, before and after personalising.")
    if rungs:
        say("The rungs are on the validation set.")


def _pooled(sizes: Iterable[tuple[float | None, int]]) -> str:
    known = [(share, images) for share, images in sizes if share is not None]
    total = sum(images for _, images in known)
    return format_share(sum(share * images for share, images in known) / total if total else None)
