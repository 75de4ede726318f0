"""Start each run under a new key, which is how copies of one state folder are told apart."""

import logging
import secrets

from edge_sdk.network.transport import Transport
from edge_sdk.state import StateFolder
from fedfit_core.protocol import Enrolment, NewRun

logger = logging.getLogger(__name__)


def start_run(transport: Transport, state: StateFolder, enrolment: Enrolment) -> Enrolment:
    """Returns the enrolment to use in this run, whose token ends in the run's key."""
    run = state.saved.run
    if run is None or state.saved.run_confirmed:
        run = NewRun(
            number=run.number + 1 if run else 1,
            key=secrets.token_urlsafe(32),
            previous=run.key if run else None,
        )
        # On disk first, so that a lost reply does not make this device look like a copy.
        state.commit(run=run, run_confirmed=False)
    if own := transport.start_run(enrolment.device_token, run).enrolment:
        logger.warning(
            "%s is a copy of another device's state, and now a device of its own", state.path
        )
        enrolment = own
        state.commit(enrolment=own, key=run.key, pending=None)
    state.commit(run_confirmed=True)
    return enrolment.model_copy(update={"device_token": f"{enrolment.device_token}.{run.key}"})


def forget_identity(state: StateFolder) -> None:
    """So that the next enrolment makes a new device. The model and the images stay."""
    identity = {"key": secrets.token_urlsafe(32), "join_token_hash": None}
    state.commit(**identity, run=None, pending=None)
