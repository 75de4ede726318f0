"""How updates are collected: each in the clear, or masked so that only their sum shows."""

from fedfit_coordinator.channels.masked import MaskedChannel
from fedfit_coordinator.channels.plain import Channel
from fedfit_core.messages.federation import FederationSpec


def channel_of(spec: FederationSpec) -> Channel:
    return MaskedChannel(spec) if spec.privacy.secure_aggregation else Channel(spec)
