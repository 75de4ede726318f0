"""The settings that cannot go with secure aggregation, and why."""

from fedfit_core.formats.encodings import EXACT
from fedfit_core.messages.federation import Privacy
from fedfit_core.messages.groups import FEWEST_HOLDERS
from fedfit_core.methods import TrainingSettings
from fedfit_core.options import Policy
from fedfit_core.support.errors import InputError

SECURE_POLICY = {"clip": 0, "quorum": FEWEST_HOLDERS}
"""In place of the usual defaults."""


def check_policy(privacy: Privacy, policy: Policy) -> None:
    hidden = "it needs single updates, which the coordinator never sees"
    few = f"a sum needs at least {FEWEST_HOLDERS} devices"
    _refuse(
        privacy,
        (policy.asynchronous, "asynchronous rounds: devices must mask their updates together"),
        (policy.average != "mean", f"a {policy.average} average: {hidden}"),
        (policy.clip > 0, f"clip: {hidden}"),
        (policy.discard > 0, f"discard: {hidden}"),
        (policy.quorum < FEWEST_HOLDERS, f"a quorum of {policy.quorum}: {few}"),
    )


def check_settings(privacy: Privacy, settings: TrainingSettings) -> None:
    noise = "a masked update looks like noise, and cannot be compressed"
    _refuse(
        privacy,
        (settings.upload_fraction < 1, f"an upload_fraction below 1: {noise}"),
        (settings.upload_bits != EXACT, f"upload_bits: {noise}"),
    )


def _refuse(privacy: Privacy, *clashes: tuple[bool, str]) -> None:
    for is_given, reason in clashes:
        if privacy.secure_aggregation and is_given:
            raise InputError(f"secure aggregation cannot go with {reason}")
