"""Enrol devices, recognise them by their tokens, and take in their reports."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from fedfit_coordinator.store import devices, federations, tokens, versions
from fedfit_coordinator.store.operations import Operations
from fedfit_coordinator.store.records import Device, Federation
from fedfit_coordinator.store.tokens import device_token, hash_token, require_valid
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import (
    PROTOCOL,
    Enrolment,
    EnrolmentRequest,
    ModelReport,
    NewRun,
    RunReply,
)
from fedfit_core.support.errors import Cause, Refusal, RefusedError
from fedfit_core.support.wording import amount


@dataclass
class Registry(Operations):
    _on_report: Callable[[int], None]
    """Takes the federation's id."""

    def device_for(self, credential: str) -> Device:
        """`credential` is a device token, and after a dot the key of its run."""
        token, _, run_key = credential.partition(".")
        with self._database.read() as connection:
            device = devices.find_by_token(connection, hash_token(token))
            if device is None and (reason := devices.why_ended(connection, hash_token(token))):
                raise RefusedError(Refusal.UNAUTHORISED, reason, Cause.SHUT_OUT)
        if device is None:
            raise RefusedError(Refusal.UNAUTHORISED, "this coordinator does not know this device")
        _require_not_revoked(device)
        if run_key and not _is_run(device, run_key):
            raise RefusedError(Refusal.COPIED, "a copy of this device's state has started a run")
        return device

    def enrol(self, join_token_id: int, request: EnrolmentRequest) -> Enrolment:
        with self._database.write() as connection:
            federation = federations.of_token(connection, join_token_id)
            if request.federation_id not in (None, federation.public_id):
                message = f"the join token is for a different federation, named {federation.name!r}"
                raise RefusedError(Refusal.CONFLICT, message)
            fields = {"name": request.name, "protocol": PROTOCOL, "join_token_id": join_token_id}
            return self._admit(connection, federation, request.key, Refusal.UNAUTHORISED, **fields)

    def start_run(self, caller: Device, run: NewRun) -> RunReply:
        """Each run names the one before it. Of two copies of a device, the second cannot.

        That one becomes a new device, if the join token that the first came by still allows it.
        """
        with self._changing(caller.federation_id) as (connection, federation, now):
            device, roster_id = devices.get(connection, caller.id), federation.spec.roster_id
            fields = {
                "run_number": run.number,
                "run_hash": hash_token(run.key),
                "protocol": PROTOCOL,
                "name": run.name or device.name,
            }
            facts: dict[str, Any] = {"roster_id": roster_id, "name": fields["name"]}
            facts["epsilon_spent"] = device.epsilon_spent or 0
            # A number further on means that this database was restored from a backup.
            follows = _is_run(device, run.previous) or run.number > device.run_number + 1
            if follows or _is_run(device, run.key) or device.run_hash is None:
                devices.record_contact(connection, device, now, **fields)
                return RunReply(enrolment=None, **facts)
            inherited = {key: getattr(device, key) for key in ("join_token_id", "epsilon_spent")}
            copy = self._admit(
                connection, federation, run.key, Refusal.COPIED, **inherited | fields
            )
            return RunReply(enrolment=copy, **facts)

    def spec_for(self, device: Device) -> FederationSpec:
        with self._database.read() as connection:
            return federations.get(connection, device.federation_id).spec

    def accept_report(self, device: Device, report: ModelReport) -> None:
        with self._changing(device.federation_id, durable=False) as (connection, federation, now):
            federations.check_rung(federation, report.rung)
            if report.version > federation.version:
                raise RefusedError(Refusal.INVALID, f"there is no version {report.version}")
            counted = devices.get(connection, device.id).reported_version
            if report.hold_out_images and (counted is None or report.version > counted):
                versions.add_report(connection, federation.id, report)
                counted = report.version
            values = {"report": report.model_dump(), "reported_version": counted}
            devices.record_contact(connection, device, now, **values)
            federations.count_on(connection, federation.id, served_bytes=report.download_bytes)
        if federation.serving_version is not None:
            self._on_report(federation.id)

    def _admit(
        self, connection: Connection, federation: Federation, key: str, code: Refusal, **fields: Any
    ) -> Enrolment:
        """The same key is the same device, so a request whose reply was lost can be repeated."""
        now, token = self._clock(), device_token(key, federation.public_id)
        fields["token_hash"] = hash_token(token)
        if known := devices.find_by_key(connection, federation.id, hash_token(key)):
            _require_not_revoked(known)
            shown = sorted(devices.join_tokens_of(connection, known.id))
            devices.record_contact(connection, known, now, earlier_token_ids=shown, **fields)
        elif devices.was_erased(connection, federation.id, hash_token(key)):
            message = f"{devices.ERASED}; to join again, use a new state folder"
            raise RefusedError(Refusal.UNAUTHORISED, message, Cause.SHUT_OUT)
        else:
            _use_join_token(connection, fields["join_token_id"], now, code)
            devices.add(connection, federation.id, hash_token(key), now, **fields)
        return Enrolment(
            device_token=token,
            federation_id=federation.public_id,
            spec=federation.spec,
        )


def _use_join_token(connection: Connection, token_id: int, now: float, code: Refusal) -> None:
    if (token := tokens.find(connection, token_id)) is None:
        raise RefusedError(code, "the join token is gone")
    require_valid(token, now, code)
    if token.max_uses is not None and token.uses >= token.max_uses:
        admitted = amount(token.max_uses, "device")
        raise RefusedError(code, f"the join token is used up: it admits {admitted}")
    tokens.count_use(connection, token_id)


def _is_run(device: Device, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(device.run_hash or "", hash_token(key))


def _require_not_revoked(device: Device) -> None:
    if device.revoked_at is not None:
        raise RefusedError(Refusal.UNAUTHORISED, "an admin has revoked this device", Cause.SHUT_OUT)
