import argparse
import os
import platform
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from edge_sdk import Budget, InputError
from edge_sdk.resources.profile import read_profile
from edge_sdk.sizing.measurements import thread_allowance
from edge_sdk.state.files import write_atomically
from fedfit.bench import tables
from fedfit.bench.measure import measure_device
from fedfit.bench.results import Results, merge
from fedfit.bench.rounds import time_rounds
from fedfit.commands._status_line import StatusLine
from fedfit.terminal import live_line, note, say_json
from fedfit_core.creation import NewFederation
from fedfit_core.support.extras import has_extra, install_command
from fedfit_core.support.records import validating


def run_bench(arguments: argparse.Namespace) -> None:
    out = arguments.out or Path(f"fedfit-bench{'-merged' if arguments.merge else ''}.json")
    if out.suffix.lower() != ".json":
        raise InputError(f"--out must name a .json file, not {out}")
    with live_line() as show:
        results = merge(arguments.merge) if arguments.merge else _measure(arguments, show)
    if arguments.json:
        say_json(results.model_dump(mode="json"))
    else:
        tables.show(results)
    write_atomically(out, results.model_dump_json(indent=2).encode())
    if find_spec("matplotlib"):
        from fedfit.bench.plot import draw

        write_atomically(out.with_suffix(".png"), draw(results))
        note(f"Wrote {out} and {out.with_suffix('.png')}")
    else:
        note(f"Wrote {out}. For a plot, `pip install matplotlib` or --merge it on another machine")


def _measure(arguments: argparse.Namespace, show: Callable[[str], None]) -> Results:
    name, model = arguments.name or platform.node() or "device", arguments.model or "cnn"
    threads = thread_allowance(Budget(threads=arguments.threads), read_profile())
    with validating("cannot benchmark that"):
        spec = NewFederation(
            name="bench",
            classes=tuple("0123456789"),
            model=model,
            image_size=arguments.image_size or 32,
            channels=arguments.channels or 3,
        ).to_spec()
    rounds = []
    if arguments.url:
        # First, so that devices which were started together share their rounds.
        token = arguments.token or os.environ.get("FEDFIT_JOIN_TOKEN")
        rounds = time_rounds(
            arguments.url,
            token,
            arguments.data,
            arguments.rounds,
            name,
            threads,
            StatusLine(show),
        )
    if not has_extra("train"):
        note(f"Timing the ONNX engine only. To time torch too: {install_command('train')}")
    note("Timing every size. Keep the device quiet meanwhile.")
    device = measure_device(spec, model, name, threads, arguments.seconds, show)
    return Results(devices=[device.model_copy(update={"rounds": rounds})])
