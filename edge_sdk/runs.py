"""Start each run under a new key, which is how copies of one state folder are told apart."""

import logging
import secrets

from edge_sdk.network.transport import Transport
from edge_sdk.state import StateFolder
from fedfit_core.protocol import Enrolment, NewRun

logger = logging.getLogger(__name__)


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
