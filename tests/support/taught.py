"""Real devices and a coordinator on one thread, with a small random teacher."""

from functools import partial
from pathlib import Path

from edge_sdk import Budget, Device
from fedfit.models.preparing import preparation
from fedfit_core.formats.model_file import encode_model
from fedfit_core.model.blueprint import initial_model
from fedfit_core.options import ModelRequest
from fedfit_export import Predictor
from tests.support.harness import ADMIN
from tests.support.images import CLASSES
from tests.support.models import blueprint, conv, node, pooled_head
from tests.support.scripted import Stage
from tests.support.weights import write_teacher


def prepared(classes=CLASSES, **fields):
    """The request and the weights of a federation `f`, by default with a teacher."""
    layers = (
        conv("first", "image", 16, padding=(0, 0)),
        node("activation", "first_relu", "first"),
        conv("second", "first_relu", 32, padding=(0, 0)),
        node("activation", "second_relu", "second"),
    )
    model = initial_model(blueprint(*layers, *pooled_head("second_relu"), side=16), seed=0)
    Path("cnn.safetensors").write_bytes(encode_model(model, ("x", "y", "z")))
    usual = {"name": "f", "classes": classes, "image_size": 16, "sizes": (1, 1 / 4)}
    usual |= {"weights": "cnn.safetensors", "teacher_weights": write_teacher("teacher")}
    return preparation("photos", usual | fields, None, lambda _: None)()


class School(Stage):
    """With `old`, it starts as a federation with those fields, and no pre-trained network."""

    def __init__(self, location="db", old=None, **fields):
        self._fields, self._is_old = fields, old is not None
        super().__init__(location, **{"classes": CLASSES, "image_size": 16} | (old or {}))

    def create(self, devices, **fields):
        if self._is_old:
            return super().create(devices, **fields)
        self.join_token = self.coordinator.administration.create(ADMIN, *prepared(**self._fields))
        return []

    def device(self, name="laptop", share=None, budget=None, **options):
        class Staged(Device):
            _host = self

        budget = Budget(macs_fraction=share, **budget or {})
        opened = partial(Staged, max_celsius=None, min_battery_percent=None, budget=budget)
        options = {"state_dir": f"{name}.state", "on_status": self.statuses.append} | options
        return opened("http://127.0.0.1:1", token=self.join_token, **options)

    def run(self, name, data=None, rounds=1, **options):
        with self.device(name, **options) as device:
            return device.train(data, rounds=rounds, timeout=3000)

    def download(self, **wanted):
        return Predictor(
            self.coordinator.downloads.for_admin("f", ModelRequest(**wanted), "onnx").content
        )

    def upgrade(self, **fields):
        self.coordinator.upgrades.begin(ADMIN, "f", *prepared(self.status().classes, **fields))
