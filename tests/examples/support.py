import subprocess
from pathlib import Path

from fedfit.models.choice import PRESETS
from fedfit_core.formats.model_file import encode_model
from fedfit_core.model.blueprint import initial_model
from tests.support.models import blueprint, conv, node, pooled_head
from tests.support.weights import write_teacher

ROOT = Path(__file__).parents[2]
USUAL_URL = "http://127.0.0.1:8470"


def run(command):
    done = subprocess.run(command, shell=isinstance(command, str), capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


def write_small_network(path):
    """In place of published weights. Its filters are random, but can tell stripes apart."""
    layers = (
        node("average_pool", "small", "image", kernel=(12, 12), stride=(12, 12)),
        conv("first", "small", 32, padding=(0, 0)),
        node("activation", "first_relu", "first"),
        conv("second", "first_relu", 64, padding=(0, 0)),
        node("activation", "second_relu", "second"),
    )
    model = initial_model(blueprint(*layers, *pooled_head("second_relu"), side=64), seed=0)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode_model(model, ("x", "y", "z")))
    return path


def small_network_for_the_preset():
    """A folder of the weights' name here is taken before the hub is asked."""
    write_small_network(Path(PRESETS["photos"]["weights"], "model.safetensors"))
    write_teacher()
