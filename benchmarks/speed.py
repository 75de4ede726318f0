"""Training, prediction, export and start-up beside their usual alternatives, on one thread.

python -m benchmarks.speed [training] [prediction] [export] [start_up]. `export` needs onnxscript.
"""

import logging
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from benchmarks.measuring import interleaved, print_table, scaled
from edge_sdk import jobs
from edge_sdk.data.examples import Examples
from edge_sdk.engines.torch.network import Network, standalone_module
from edge_sdk.engines.torch.trainer import fit
from edge_sdk.learning.fit import Engine, FitConfig
from edge_sdk.methods import device_half
from edge_sdk.worker.link import Link
from fedfit.bench.jobs import masked_network
from fedfit_core.creation import NewFederation
from fedfit_core.messages.protocol import Task
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.blueprint import initial_model
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import slice_model
from fedfit_export import Predictor
from fedfit_export.graph import export_onnx
from fedfit_export.metadata import Provenance
from fedfit_export.runtime import open_session

SPEC = NewFederation(name="speed", classes=list("abcdefghij")).to_spec()
PROVENANCE = Provenance(classes=SPEC.classes, federation=SPEC.name, version=0, trained=True)
FULL = initial_model(SPEC.blueprint, seed=0)
SIZES = {
    label: {group: width // divisor for group, width in SPEC.layout.widths.items()}
    for label, divisor in (("Full", 1), ("Half", 2), ("Quarter", 4))
}
NOISE = Examples.noise(32, SPEC.blueprint.image, len(SPEC.classes))
STEPS = scaled(20, 1)


class Standardised(nn.Conv2d):
    """The built-in network's convolution, as a torch user would write it."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, 3, padding=1)
        self.gain = nn.Parameter(torch.full((outputs, 1, 1, 1), 1.2 / (9 * inputs) ** 0.5))

    def forward(self, images):
        filters = functional.layer_norm(self.weight, self.weight.shape[1:]) * self.gain
        return functional.conv2d(images, filters, self.bias, padding=1)


def masked_in_default_layout(widths):
    """The same layers in the same order, with torch's default memory format and optimiser."""
    layers, inputs, kept_inputs = [], 3, 3
    for (group, outputs), pools in zip(SPEC.layout.widths.items(), (1, 1, 1, 0), strict=True):
        layer = Standardised(inputs, outputs)
        mask = torch.zeros_like(layer.weight)
        mask[: widths[group], :kept_inputs] = 1
        layers += [prune.custom_from_mask(layer, "weight", mask), *[nn.MaxPool2d(2)] * pools]
        layers.append(nn.ReLU())
        inputs, kept_inputs = outputs, widths[group]
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))
    optimiser = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    images, labels = torch.randn(32, 3, 32, 32), torch.from_numpy(NOISE.labels)

    def train():
        for _ in range(STEPS):
            functional.cross_entropy(module(images), labels).backward()
            optimiser.step()
            optimiser.zero_grad()

    return train


def training():
    half, plain, rows = device_half(SPEC), TrainingSettings(), []
    task = Task(id=0, round=1, last_round=None, rung=0, seed=0, seconds_left=0)
    for label, widths in SIZES.items():
        work = FitConfig(
            task, half.stand_in(widths), None, NOISE, STEPS, Link(), engine=Engine.TORCH
        )
        runs = {
            "pruned": partial(fit, Network(slice_model(FULL, widths)), work, plain),
            "masked": partial(fit, masked_network(SPEC, widths), work, plain),
            "default": masked_in_default_layout(widths),
            "recipe": partial(half.train, work),
        }
        rows.append([label, *_against_first(interleaved(runs, turns=7), 1000 / STEPS)])
    headings = ["Width", "Pruned", "Masked, tuned alike", "Masked, default layout", "The recipe"]
    print_table("Milliseconds a training step of 32 images", headings, rows)


class WholeModel(nn.Module):
    """From uint8 pixels to probabilities, as the ONNX file goes."""

    def __init__(self, model):
        super().__init__()
        self.layers = standalone_module(fold(model))
        self.eval()

    def forward(self, image):
        return self.layers((image.permute(0, 3, 1, 2).float() - 114.75) / 63.75).softmax(1)


def prediction():
    pixels, rows = NOISE.pixels()[0], []
    for label, widths in SIZES.items():
        file = export_onnx(model := slice_model(FULL, widths), PROVENANCE)
        module = WholeModel(model)
        runs = {
            "ours": partial(Predictor(file).predict, pixels),
            "eager": lambda module=module: module(torch.from_numpy(pixels[None])).argmax().item(),
            "bare": partial(open_session(file, 1).run, None, {"image": pixels[None]}),
        }
        with torch.inference_mode():
            rows.append([label, *_against_first(interleaved(runs, turns=101, repeats=50), 1e6)])
    headings = ["Width", "`Predictor.predict`", "torch eager", "Bare ONNX Runtime"]
    print_table("Microseconds a prediction", headings, rows)


def export():
    batch, rows = NOISE.pixels()[:2], []

    def with_torch(model):
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                WholeModel(model),
                (torch.from_numpy(batch),),
                input_names=["image"],
                dynamic_shapes=({0: "N"},),
                verbose=False,
            )
        return program.model_proto.SerializeToString()

    for label, widths in SIZES.items():
        model = slice_model(FULL, widths)
        exports = {
            "ours": partial(export_onnx, model, PROVENANCE),
            "torch": partial(with_torch, model),
        }
        runs = {
            name: partial(open_session(run(), 1).run, None, {"image": batch[:1]})
            for name, run in exports.items()
        }
        np.testing.assert_allclose(runs["ours"](), runs["torch"](), atol=1e-5)
        exporting, running = interleaved(exports, turns=3), interleaved(runs, 101, repeats=50)
        rows.append([label, *_against_first(exporting, 1000), *_against_first(running, 1e6)])
    headings = ["Width", "Export, ms", "`torch.onnx.export`", "Running it, µs", "Running torch's"]
    print_table("Export", headings, rows)


def start_up():
    commands = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "`fedfit --help`": [Path(sys.executable).with_name("fedfit"), "--help"],
        "`import edge_sdk`": [sys.executable, "-c", "import edge_sdk"],
        "`from edge_sdk import Device`": [sys.executable, "-c", "from edge_sdk import Device"],
    }
    runs = {
        label: partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        for label, command in commands.items()
    }
    seconds = interleaved(runs, turns=9)
    print_table("Seconds to start and end", list(seconds), [[f"{s:.2f}" for s in seconds.values()]])


def _against_first(seconds, unit):
    first, *others = seconds.values()
    return [f"{unit * first:,.1f}", *(f"{unit * s:,.1f} ({s / first:,.2f}x)" for s in others)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    jobs.start_engine(Link(), Engine.TORCH)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    tables = {table.__name__: table for table in (training, prediction, export, start_up)}
    for name in sys.argv[1:] or tables:
        tables[name]()
