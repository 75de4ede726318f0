"""A channel owns protecting an update, and sending it. Noise is a stage before it."""

from collections.abc import Callable

from edge_sdk.channels.masked import MaskedChannel
from edge_sdk.channels.noise import Noise, Stage
from edge_sdk.channels.plain import Channel
from edge_sdk.channels.privacy_filter import PrivacyFilter, PrivacyRequirements
from edge_sdk.connection.transport import Transport
from edge_sdk.state.folder import StateFolder
from edge_sdk.worker.link import Worker
from fedfit_core.messages.protocol import Enrolment


def open_channel(
    enrolment: Enrolment,
    requirements: PrivacyRequirements,
    state: StateFolder,
    transport: Transport,
    worker: Worker,
    may_enter: Callable[[str], bool],
) -> Channel:
    privacy = enrolment.spec.privacy
    reports = PrivacyFilter(privacy, requirements)
    stage = Stage() if privacy.epsilon is None else Noise(enrolment, state.ledger, reports)
    if privacy.secure_aggregation:
        return MaskedChannel(state, reports, stage, enrolment, transport, worker, may_enter)
    return Channel(state, reports, stage)
