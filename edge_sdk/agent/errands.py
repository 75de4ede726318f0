"""Work outside the rounds. It needs the coordinator only for what the device lacks."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from edge_sdk.agent.host import Setup
from edge_sdk.agent.inbox import Chore, Errand
from edge_sdk.agent.supervisor import Supervisor
from edge_sdk.local.dataset import last_data
from edge_sdk.status import Phase
from fedfit_core.support.errors import FedfitError

logger = logging.getLogger(__name__)


def advance(errand: Errand, setup: Setup, supervisor: Supervisor) -> bool:
    """Do its chore. False if that has left another to do."""
    match errand.chore:
        case Chore.ENROL:
            supervisor.report(Phase.JOINING, setup.coordinator)
            setup.membership.enrol()
        case Chore.REJOIN:
            setup.membership.rejoin()
        case Chore.REBUILD:
            has_rebuilt = _rebuild(setup, supervisor, online=False)
            if has_rebuilt and not setup.labels.has_seen_a_change:
                return True
            if not (errand.needs_model or setup.local.state.saved.model):
                return True
            errand.chore = Chore.FETCH
            errand.needs_model &= not has_rebuilt
            return False
        case Chore.REFIT:
            _rebuild(setup, supervisor, online=False, is_quick=True)
        case Chore.FETCH:
            return _rebuild(setup, supervisor, online=True)
    return True


def _rebuild(setup: Setup, supervisor: Supervisor, *, online: bool, is_quick: bool = False) -> bool:
    state, membership = setup.local.state, setup.membership
    if (path := last_data(state)) and not Path(path).exists():
        logger.warning("%s has gone, so the model is rebuilt without it", path)
        path = None
    enrolment = membership.start_run() if online else state.saved.enrolment or membership.enrol()
    with closing(setup.participant(enrolment, supervisor)) as participant:
        participant.load(path, skip_strays=True)
        may_train = not (is_quick or supervisor.obstacle())
        has_rebuilt = participant.personalise(online=online, may_train=may_train) is not None
        if (state.batches.book.forgotten or state.batches.book.forgets_earlier) and not is_quick:
            # If it cannot be told now, the next run tells it.
            with suppress(FedfitError):
                participant.sync()
    return has_rebuilt
