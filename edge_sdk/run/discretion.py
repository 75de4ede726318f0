"""What may leave the device, given what protects the federation and what the app insists on."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from edge_sdk.state.ledger import Ledger
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import CheckIn, Costs, Enrolment, ModelReport, UpdateReport
from fedfit_core.methods.directions import CLASS_SUMS, NOISE, NOISE_PARTS
from fedfit_core.methods.sums import SUMS
from fedfit_core.privacy.shells import LARGEST_THRESHOLD, rounded_count
from fedfit_core.support.errors import InputError, PrivacyError

# The size that a device picks must not depend on how many images it has.
_NOMINAL_IMAGES = 256
_NO_REASON = "it gives no reason, as one could depend on its images"


@dataclass(frozen=True)
class Demands:
    """The app's. No coordinator can lower them."""

    max_epsilon: float | None = None
    secure_aggregation: bool = False

    def __post_init__(self) -> None:
        most: object = self.max_epsilon
        if most is not None and not (isinstance(most, Real) and float(most) >= 0):
            raise InputError(f"max_epsilon must be a number from 0 up, not {most!r}")


class Discretion:
    def __init__(self, enrolment: Enrolment, demands: Demands, ledger: Ledger) -> None:
        self._enrolment, self._demands, self._ledger = enrolment, demands, ledger
        self._privacy = enrolment.spec.privacy
        self._is_private = self._privacy.epsilon is not None or demands.max_epsilon is not None

    def require_protection(self) -> None:
        privacy, most = self._privacy, self._demands.max_epsilon
        offered = f"Its protection is {privacy.describe()}"
        if most is not None and (privacy.epsilon is None or privacy.epsilon > most):
            raise PrivacyError(f"the federation would spend more than epsilon {most:g}. {offered}")
        if self._demands.secure_aggregation and not privacy.secure_aggregation:
            raise PrivacyError(f"the federation has no secure aggregation. {offered}")

    def sized_for(self, image_count: int) -> int:
        return _NOMINAL_IMAGES if self._is_private else image_count

    def check_in(self, request: CheckIn) -> CheckIn:
        """Free memory, free disk and heat all follow the work that the images make."""
        if not self._is_private:
            return request
        readings = dict.fromkeys(
            ("battery", "temperature_celsius", "throttling", "free_disk_bytes")
        )
        profile = request.profile.model_copy(update=readings | {"available_memory_bytes": 0})
        reason = request.reason and _NO_REASON
        return CheckIn(profile=profile, will_train=request.will_train, reason=reason)

    def model_report(self, report: ModelReport) -> ModelReport | None:
        if self._is_private:
            return None
        if not (self._privacy.secure_aggregation or self._demands.secure_aggregation):
            return report
        figures = dict.fromkeys(("accuracy_before", "accuracy_after", "accuracy_in_use"))
        used = Costs(**report.used.model_dump(exclude={"round_seconds"}))
        return report.model_copy(update=figures | {"hold_out_images": 0, "used": used})

    def update_report(self, report: UpdateReport) -> UpdateReport:
        """What goes in the clear."""
        if not self._privacy.is_on:
            return report
        images = 1 if self._is_private else rounded_count(report.images)
        return report.model_copy(update={"images": images, "steps": 0, "loss": 0, "seconds": 0})

    def released(self, update: bytes, peers: int = LARGEST_THRESHOLD) -> bytes:
        """With noise, if the federation has an epsilon. Under masks, `peers` devices share it."""
        if self._privacy.epsilon is None:
            return update
        # An app that names an epsilon trusts other devices only if it has asked for masks too.
        is_alone = self._demands.max_epsilon is not None and not self._demands.secure_aggregation
        share = 1 if is_alone or not self._privacy.secure_aggregation else 1 / peers
        payload, facts = wire.decode(update)
        # One that has been through here before holds no exact sums.
        exact = None if NOISE in payload.arrays else payload.arrays[CLASS_SUMS].astype(np.int64)
        sums, share = self._ledger.release(self._enrolment, share, exact)
        noisy = {
            CLASS_SUMS: sums.astype(np.float32),
            NOISE: np.full(1, round(share * NOISE_PARTS), np.float32),
        }
        report = self.update_report(UpdateReport.model_validate(facts))
        return wire.encode(wire.Payload(payload.selection).with_extras(noisy, SUMS), report)
