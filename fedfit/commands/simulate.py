from __future__ import annotations

import argparse
import json
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from edge_sdk.resources.profile import read_profile
from edge_sdk.state.files import write_atomically, writing
from fedfit.settings import parse_settings
from fedfit.simulation import tables
from fedfit.simulation.backends import Backend, LocalBackend
from fedfit.simulation.experiment import plan_experiment
from fedfit.simulation.fleet import build_fleet
from fedfit.simulation.scenario import Scenario, load_scenario
from fedfit.terminal import format_classes, live_line, note, progress_bar, say_json
from fedfit_core.support.errors import InputError
from fedfit_core.support.extras import require_extra

if TYPE_CHECKING:
    from fedfit.simulation.results import RunResult
    from fedfit.simulation.run import Simulation


_WORKER_BYTES = 600 * 2**20


def run_simulate(arguments: argparse.Namespace) -> None:
    require_extra("coordinator", "fedfit simulate")
    from fedfit.simulation.run import open_simulation

    scenario = load_scenario(
        arguments.scenario, seed=arguments.seed, rounds=arguments.rounds, engine=arguments.engine
    )
    settings = parse_settings(arguments.set)
    with live_line() as show:
        show("loading the data")
        fleet = build_fleet(scenario, arguments.data)
    count, *shape = fleet.dataset.pixels.shape
    classes = format_classes(fleet.dataset.classes)
    note(f"{count:,} images of {' x '.join(map(str, shape))} in {classes}")
    # All are planned first, so that a mistake in the last one shows before hours of work.
    experiments = [plan_experiment(fleet, n, settings) for n in _names(arguments.method, scenario)]
    out = arguments.out or Path("fedfit-simulation") / arguments.scenario.stem
    with writing(out):
        (out / "runs").mkdir(parents=True, exist_ok=True)
    results = []
    with ExitStack() as cleanup:
        backend = _backend(arguments, out / "runs")
        cleanup.callback(backend.stop)
        for experiment in experiments:
            with open_simulation(
                experiment, backend, out / "runs", fresh=arguments.fresh
            ) as opened:
                results.append(_finish(opened, experiment.name, scenario.rounds))
            # After each, so that a method that fails does not take the others' results with it.
            document = _write(results, out, arguments.scenario.stem)
    if arguments.json:
        say_json(document)
    else:
        tables.show(results)
    note(f"Wrote the results to {out}")


def _names(given: list[str] | None, scenario: Scenario) -> list[str]:
    typed = [name.strip() for text in given or [] for name in text.split(",") if name.strip()]
    everything = list(scenario.methods) or [scenario.method]
    names = [name for each in typed for name in (everything if each == "all" else [each])]
    return list(dict.fromkeys(names)) or [scenario.method]


def _backend(arguments: argparse.Namespace, log_folder: Path) -> Backend:
    if arguments.backend == "local":
        if arguments.ray_address:
            raise InputError("--ray-address needs --backend ray")
        profile = read_profile()
        room = max(1, profile.available_memory_bytes // _WORKER_BYTES)
        return LocalBackend(arguments.workers or min(profile.cores, room), log_folder)
    require_extra("ray", "--backend ray")
    from fedfit.simulation.ray_backend import RayBackend

    return RayBackend(arguments.ray_address, arguments.workers)


def _finish(simulation: Simulation, name: str, rounds: int) -> RunResult:
    if done := simulation.history.rounds_completed:
        note(f"{name}: resuming after round {done}; --fresh would start again")
    with progress_bar(name, rounds) as show:
        show(done, "rounds")
        for history in simulation.rounds():
            latest = f", at {history.curve[-1].personal_accuracy:.1%}" if history.curve else ""
            show(history.rounds_completed, f"rounds{latest}")
    with live_line() as show_line:
        show_line(f"{name}: testing each device's model")
        return simulation.measure()


def _write(results: list[RunResult], out: Path, title: str) -> dict[str, object]:
    runs = [result.model_dump(mode="json") for result in results]
    headline = {key: value for key, value in runs[0].items() if key.endswith("_accuracy")}
    document = {"format": 1, **headline, "runs": runs}
    write_atomically(out / "results.json", json.dumps(document, indent=2).encode())
    if find_spec("matplotlib"):
        from fedfit.simulation.plot import draw

        write_atomically(out / "results.png", draw(results, title))
    return document
