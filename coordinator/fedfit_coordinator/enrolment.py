"""Turn a join token into a device token, and a device token into a device."""

from collections.abc import Callable

from fedfit_coordinator.store import devices, federations
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.tokens import hash_token, new_token
from fedfit_core.errors import Refusal, RefusedError
from fedfit_core.protocol import PROTOCOLS, Enrolment, EnrolmentRequest


class Registry:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def federation_for(self, join_token: str) -> int:
        with self._database.read() as connection:
            federation_id = federations.id_for_join_token(connection, hash_token(join_token))
        if federation_id is None:
            raise RefusedError(
                Refusal.UNAUTHORISED, "this coordinator does not know that join token"
            )
        return federation_id

    def device_for(self, device_token: str) -> Device:
        with self._database.read() as connection:
            device = devices.find_by_token(connection, hash_token(device_token))
        if device is None:
            raise RefusedError(Refusal.UNAUTHORISED, "this coordinator does not know this device")
        return device

    def enrol(self, federation_id: int, request: EnrolmentRequest) -> Enrolment:
        protocol = max(set(PROTOCOLS) & set(request.protocols), default=None)
        if protocol is None:
            raise RefusedError(
                Refusal.INVALID,
                f"the device speaks protocols {list(request.protocols)} and the coordinator "
                f"{list(PROTOCOLS)}: upgrade the older one",
            )
        token = new_token("device")
        with self._database.write() as connection:
            federation = federations.get(connection, federation_id, lock=True)
            if request.federation_id not in (None, federation.public_id):
                message = f"the join token is for another federation, {federation.name!r}"
                raise RefusedError(Refusal.CONFLICT, message)
            devices.enrol(
                connection,
                federation_id,
                hash_token(request.key),
                self._clock(),
                token_hash=hash_token(token),
                name=request.name,
                protocol=protocol,
            )
        return Enrolment(
            protocol=protocol,
            device_token=token,
            federation_id=federation.public_id,
            spec=federation.spec,
        )
