"""Put together what admins are told of a federation and its versions."""

import math
from dataclasses import asdict

from sqlalchemy import Connection

from fedfit_coordinator.progress import current_round, progress_of, tally
from fedfit_coordinator.round_rules import Tally
from fedfit_coordinator.store import devices, reports, round_listings, rounds, validation, versions
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.rounds import Round
from fedfit_coordinator.store.versions import Version
from fedfit_core.admin import (
    FederationStatus,
    FederationSummary,
    LiveRound,
    RungAccuracy,
    RungStatus,
    Traffic,
    VersionStatus,
)
from fedfit_core.folding import exported_layout
from fedfit_core.methods import method_named


def read_summary(connection: Connection, federation: Federation) -> FederationSummary:
    return _summary(federation, devices.count_by_rung(connection, federation.id))


def _summary(federation: Federation, devices_at: dict[int | None, int]) -> FederationSummary:
    return FederationSummary(
        name=federation.name,
        method=federation.spec.method,
        finished=federation.finished,
        paused=federation.paused,
        rounds_completed=federation.rounds_completed,
        rounds=federation.policy.rounds,
        devices=sum(devices_at.values()),
    )


def read_status(connection: Connection, federation: Federation, now: float) -> FederationStatus:
    spec, devices_at = federation.spec, devices.count_by_rung(connection, federation.id)
    last = rounds.find(connection, federation.id, federation.rounds_completed)
    current = current_round(connection, federation)
    counts = tally(connection, federation, current, now) if current else None
    live = _live_round(connection, current, counts, now) if current and counts else None
    values = sum(math.prod(one.shape(spec.layout.widths)) for one in spec.layout.tensors.values())
    return FederationStatus(
        **_summary(federation, devices_at).model_dump(),
        version=federation.version,
        waiting_for=progress_of(federation, current, counts).waiting_for,
        updates=federation.updates + (live.accepted if live else 0),
        loss=last.loss if last else None,
        round=live,
        traffic=Traffic(
            uploaded_bytes=federation.uploaded_bytes,
            downloaded_bytes=federation.downloaded_bytes,
            served_bytes=federation.served_bytes,
            dense_bytes=2 * 4 * values * federation.updates,
        ),
        validation_images=validation.count_images(connection, federation.id),
        has_shared_model=method_named(spec.method).has_whole_model,
        can_roll_back=method_named(spec.method).shares_model,
        classes=spec.classes,
        image_shape=spec.blueprint.image.shape,
        settings=spec.settings,
        policy=federation.policy.model_dump(),
        ladder=_ladder(connection, federation, devices_at),
    )


def _live_round(connection: Connection, round_: Round, counts: Tally, now: float) -> LiveRound:
    return LiveRound(
        **dict(round_listings.statuses(connection, [round_])[0]),
        wanted=counts.target,
        training=counts.working,
        stragglers=round_listings.stragglers(connection, round_.federation_id, now),
    )


def _ladder(
    connection: Connection, federation: Federation, devices_at: dict[int | None, int]
) -> list[RungStatus]:
    spec, exported = federation.spec, exported_layout(federation.spec.blueprint)
    trained = versions.get(connection, federation.id, federation.version).rounds_trained
    return [
        RungStatus(
            widths=widths,
            parameters=exported.parameters(widths),
            macs=spec.layout.macs(widths),
            rounds_trained=trained[rung],
            devices=devices_at.get(rung, 0),
        )
        for rung, widths in enumerate(spec.ladder)
    ]


def version_statuses(
    connection: Connection, federation: Federation, found: list[Version]
) -> list[VersionStatus]:
    reported = reports.by_version_and_rung(connection, federation.id, [v.number for v in found])

    def status(version: Version) -> VersionStatus:
        scores, sums = dict(enumerate(version.scores or ())), reported.get(version.number, {})
        accuracy = [
            _accuracy(rung, scores.get(rung), sums.get(rung, reports.Sums()))
            for rung in sorted(scores.keys() | sums.keys())
        ]
        return VersionStatus.model_validate(asdict(version) | {"accuracy": accuracy})

    return [status(version) for version in found]


def _accuracy(rung: int, score: float | None, sums: reports.Sums) -> RungAccuracy:
    return RungAccuracy(
        rung=rung,
        validation=score,
        hold_out_before=sums.correct_before / sums.images_before if sums.images_before else None,
        hold_out_after=sums.correct_after / sums.images_after if sums.images_after else None,
        images_before=sums.images_before,
        images_after=sums.images_after,
        devices=sums.devices,
    )
