"""Enrol once, and start each run under a new key, which tells copies of a state folder apart."""

import hashlib
import logging
import secrets

from edge_sdk.connection.transport import Transport
from edge_sdk.state.folder import StateFolder
from fedfit_core.messages.protocol import FEATURES, PROTOCOLS, Enrolment, EnrolmentRequest, NewRun
from fedfit_core.support.errors import InputError, Refusal, RefusedError, StateError
from fedfit_core.support.records import validating

logger = logging.getLogger(__name__)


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
            protocols=PROTOCOLS,
            features=FEATURES,
            key=saved.key,
            name=name,
            federation_id=federation_id,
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


def start_run(transport: Transport, state: StateFolder, enrolment: Enrolment) -> Enrolment:
    """Returns the enrolment to use in this run, whose token ends in the run's key."""
    last = state.saved.run
    if last and not state.saved.run_confirmed:
        # Only to settle it. A copy of this folder could hold the same key.
        enrolment = _announce(transport, state, enrolment, last)
    run = NewRun(
        number=last.number + 1 if last else 1,
        key=secrets.token_urlsafe(32),
        previous=last.key if last else None,
    )
    # On disk first, so that a lost reply does not make this device look like a copy.
    state.commit(run=run, run_confirmed=False)
    enrolment = _announce(transport, state, enrolment, run)
    return enrolment.model_copy(update={"device_token": f"{enrolment.device_token}.{run.key}"})


def _announce(
    transport: Transport, state: StateFolder, enrolment: Enrolment, run: NewRun
) -> Enrolment:
    # This release's, even for a run that an earlier one began.
    run = run.model_copy(update={"features": FEATURES})
    if own := transport.start_run(enrolment.device_token, run).enrolment:
        logger.warning(
            "%s is a copy of another device's state, and now a device itself", state.path
        )
        state.commit(enrolment=own, key=run.key, pending=None)
    state.commit(run_confirmed=True)
    return own or enrolment


def forget_identity(state: StateFolder) -> None:
    """So that the next enrolment makes a new device. The model and the images stay."""
    identity = {"key": secrets.token_urlsafe(32), "join_token_hash": None}
    state.commit(**identity, run=None, pending=None)
