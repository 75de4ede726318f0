"""Trade a join token for a place in a federation, once."""

import hashlib

from edge_sdk.network.transport import Transport
from edge_sdk.state import StateFolder
from fedfit_core.errors import InputError, Refusal, RefusedError, StateError
from fedfit_core.protocol import PROTOCOLS, Enrolment, EnrolmentRequest
from fedfit_core.records import validating


def enrol(transport: Transport, state: StateFolder, join_token: str | None, name: str) -> Enrolment:
    """Uses the network only the first time, or to check a join token that it has not seen."""
    saved = state.saved
    token_hash = join_token and hashlib.sha256(join_token.encode()).hexdigest()
    if saved.enrolment and token_hash in (None, saved.join_token_hash):
        return saved.enrolment
    if join_token is None:
        raise InputError(f"a join token is needed: {state.path} holds no enrolment yet")
    federation_id = saved.enrolment.federation_id if saved.enrolment else None
    with validating("this device"):
        request = EnrolmentRequest(
            protocols=PROTOCOLS, key=saved.key, name=name, federation_id=federation_id
        )
    # The key goes to disk first, so that a lost reply cannot leave a second device behind.
    state.commit()
    try:
        enrolment = transport.enrol(join_token, request)
    except RefusedError as error:
        if error.code == Refusal.CONFLICT and saved.enrolment:
            raise StateError(
                f"{state.path} belongs to federation {saved.enrolment.spec.name!r}, but {error}; "
                "use a new state folder"
            ) from error
        raise
    state.commit(enrolment=enrolment, join_token_hash=token_hash)
    return enrolment
