"""Hand-made protocol messages."""

import secrets
from functools import cache

import numpy as np

from edge_sdk.resources import read_profile
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import (
    PROTOCOL,
    PROTOCOL_HEADER,
    CheckIn,
    EnrolmentRequest,
    ModelReport,
    UpdateReport,
)
from fedfit_core.methods.batches import SUMS, Batches
from fedfit_core.methods.statistics import feature_count

HEADERS = {PROTOCOL_HEADER: str(PROTOCOL)}
_profile = cache(read_profile)


def enrolment_request(**fields):
    return EnrolmentRequest(**{"key": secrets.token_hex(16), "name": "d"} | fields)


def check_in(will_train, **fields):
    return CheckIn(profile=_profile(), will_train=will_train, **fields)


def model_report(**fields):
    source = {"version": 0, "version_in_use": 0, "rung": 5, "download_bytes": 100, "used": {}}
    accuracy = {"hold_out_images": 10, "accuracy_before": 0.5, "accuracy_after": 0.5}
    return ModelReport(**source | accuracy | fields, accuracy_in_use=0.9)


def constant_changes(layout, selection, value=1.0):
    forms = wire.weight_forms(layout, selection)
    arrays = {name: np.full(form.shape, value, np.float32) for name, form in forms.items()}
    return wire.Payload.of(layout, selection, arrays)


def encoded(payload, images=10, version=0, seconds=0.1):
    return wire.encode(
        payload,
        UpdateReport(images=images, steps=1, loss=0.5, seconds=seconds, base_version=version),
    )


RUNG = 4


def enrol(server, federation, request=None):
    body = (request or enrolment_request()).model_dump()
    return server.request(
        "POST", "/v1/device/enrolment", federation["join_token"], json=body, headers=HEADERS
    )


class RawDevice:
    def __init__(self, server, federation, rung=RUNG, name="d"):
        enrolment = enrol(server, federation, enrolment_request(name=name)).json()
        self.server, self.token = server, enrolment["device_token"]
        self.spec = FederationSpec.model_validate(enrolment["spec"])
        self.task = self.request("POST", "/tasks", json={"rung": rung}).json()["task"]
        self.changes = constant_changes(self.spec.layout, self.spec.ladder[rung])

    def request(self, method, path, **options):
        options["headers"] = HEADERS | options.get("headers", {})
        return self.server.request(method, f"/v1/device{path}", self.token, **options)

    def upload(self, content, task=None):
        return self.request("PUT", f"/tasks/{(task or self.task)['id']}/update", content=content)

    def model(self):
        return wire.decode(self.request("GET", f"/model?rung={RUNG}").content)[0]


def batches_of(spec, seed, rung=RUNG, labels=(0, 0, 1, 1), scale=1):
    """Of four samples each, and the facts that name those. Each class has a look of its own."""
    rng, means = np.random.default_rng(seed), {}
    for one, widths in enumerate(spec.ladder[rung:], rung):
        looks = np.random.default_rng(one).normal(size=(10, feature_count(spec.blueprint, widths)))
        rows = looks[list(labels)]
        means[one] = (scale * (rows + rng.normal(size=rows.shape) / 2)).astype(np.float32)
    arrays = Batches(np.array(labels), np.full(len(labels), 4), means).pack()
    tags = rng.integers(2**48, size=(len(labels), 4, 1)).tolist()
    facts = {"images": 4 * len(labels), "family": f"{seed:032}", "members": tags}
    return wire.Payload(spec.ladder[rung]).with_extras(arrays, SUMS), facts


def upload(run, device, payload, facts, rung=RUNG):
    report = UpdateReport(**{"steps": 0, "loss": 0, "seconds": 0} | facts)
    run.coordinator.uploads.accept(device, run.task(device, rung).id, wire.encode(payload, report))
