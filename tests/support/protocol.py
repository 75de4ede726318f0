"""Hand-made protocol messages."""

import secrets

import numpy as np

from edge_sdk.resources.profile import read_profile
from fedfit_core import wire
from fedfit_core.protocol import CheckIn, EnrolmentRequest, UpdateReport


def enrolment_request(**fields):
    return EnrolmentRequest(
        **{"protocols": (1,), "key": secrets.token_hex(16), "name": "d"} | fields
    )


def check_in(will_train):
    return CheckIn(profile=read_profile(), will_train=will_train)


def constant_changes(layout, selection, value=1.0):
    forms = wire.weight_forms(layout, selection)
    arrays = {name: np.full(form.shape, value, np.float32) for name, form in forms.items()}
    return wire.Payload.of(layout, selection, arrays)


def encoded(payload, samples=10):
    return wire.encode(payload, UpdateReport(samples=samples, steps=1, loss=0.5, seconds=0.1))
