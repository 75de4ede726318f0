"""The stage before a channel. Under differential privacy it adds noise, by the ledger."""

import numpy as np

from edge_sdk.channels.privacy_filter import PrivacyFilter
from edge_sdk.data.examples import LocalSamples
from edge_sdk.state.ledger import Ledger
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import Enrolment, UpdateReport
from fedfit_core.methods.batches import SUMS
from fedfit_core.methods.directions import CLASS_SUMS, NOISE, NOISE_PARTS


class Stage:
    """This one passes an update on as it is."""

    def apply(self, update: bytes, peers: int) -> bytes:
        """Nobody sees it with the noise of fewer than `peers` devices, apart from their own."""
        return update

    def samples_needed(self, images: LocalSamples) -> LocalSamples:
        return images

    def why_closed(self) -> str | None:
        """If no update may pass."""
        return None

    @property
    def epsilon_spent(self) -> float | None:
        return None


class Noise(Stage):
    def __init__(self, enrolment: Enrolment, ledger: Ledger, reports: PrivacyFilter) -> None:
        self._enrolment, self._ledger, self._reports = enrolment, ledger, reports

    def apply(self, update: bytes, peers: int) -> bytes:
        # An app that names an epsilon trusts other devices only if it has asked for masks too.
        required = self._reports.required
        is_alone = required.max_epsilon is not None and not required.secure_aggregation
        payload, facts = wire.decode(update)
        # One that has been through here before holds no exact sums.
        exact = None if NOISE in payload.arrays else payload.arrays[CLASS_SUMS].astype(np.int64)
        sums, share = self._ledger.release(self._enrolment, 1 if is_alone else 1 / peers, exact)
        noisy = {
            CLASS_SUMS: sums.astype(np.float32),
            NOISE: np.full(1, round(share * NOISE_PARTS), np.float32),
        }
        report = self._reports.update_report(UpdateReport.model_validate(facts))
        return wire.encode(wire.Payload(payload.selection).with_extras(noisy, SUMS), report)

    def samples_needed(self, images: LocalSamples) -> LocalSamples:
        if not self._ledger.has_release_for(self._enrolment):
            return images
        # New sums would be thrown away, and the last may have come too late for taking long.
        return LocalSamples(images.labelled()[:1], images.hold_out[:0])

    def why_closed(self) -> str | None:
        return self._ledger.why_closed(self._enrolment)

    @property
    def epsilon_spent(self) -> float:
        return self._ledger.epsilon_spent
