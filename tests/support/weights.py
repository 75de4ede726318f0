"""Random weights in the place of published ones, so that no test needs a model hub."""

from functools import cache
from pathlib import Path

import safetensors.numpy

from fedfit.models.choice import PRESETS
from fedfit_core.formats.model_file import torch_name
from fedfit_core.model.blueprint import initial_model
from fedfit_core.model.builtin import builtin_blueprint


@cache
def published_file(model):
    start = initial_model(builtin_blueprint(model, classes=7, image_size=32, channels=3), seed=0)
    tensors = {torch_name(spec): start.weights[name] for name, spec in start.layout.tensors.items()}
    return safetensors.numpy.save(tensors)


def stand_in_for(name, model):
    """A folder of that name here is taken before the hub is asked."""
    Path(name).mkdir(parents=True)
    Path(name, "model.safetensors").write_bytes(published_file(model))


def stand_in_for_the_preset():
    stand_in_for(PRESETS["photos"]["weights"], "mobilenet-v3-small")
