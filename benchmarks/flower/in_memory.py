"""Flower's `start_server` and `start_client` with its stock FedAvg. It runs in Flower's Python.

server PORT FOLDER ROUNDS reads FOLDER/initial.npz. client PORT [JOB.pickle] trains only with a job.
"""

import pickle
import sys
import time
from pathlib import Path

import flwr
import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import FedAvg

CLIENTS = 4


def server(port, folder, rounds, keeps=""):
    folder = Path(folder)

    def after_round(number, arrays, _config):
        with (folder / "times").open("a") as times:
            print(time.time(), file=times)
        if keeps:
            np.savez(folder / f"round-{number}.npz", *arrays)

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        evaluate_fn=after_round,
        on_fit_config_fn=lambda number: {"round": number, "rounds": int(rounds)},
        initial_parameters=ndarrays_to_parameters(list(np.load(folder / "initial.npz").values())),
    )
    flwr.server.start_server(
        server_address=f"127.0.0.1:{port}",
        config=flwr.server.ServerConfig(num_rounds=int(rounds)),
        strategy=strategy,
    )


class Idle(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        return parameters, 10, {}


class Training(flwr.client.NumPyClient):
    """With fedfit's own tuned network and loop, so that no step is slower than it need be."""

    def __init__(self, job):
        from edge_sdk import jobs
        from edge_sdk.worker.link import Link

        self._link = Link()
        jobs.start_engine(self._link, jobs.Engine.ONNX)
        self._half, self._widths, self._examples, self._seed = pickle.loads(Path(job).read_bytes())

    def fit(self, parameters, config):
        from edge_sdk.learning.fit import FitConfig
        from fedfit_core.formats.wire import Payload
        from fedfit_core.messages.protocol import Task

        half, number = self._half, config["round"]
        arrays = dict(zip(half.layout.tensors, parameters, strict=True))
        offer = Payload.of(half.layout, self._widths, arrays)
        rest = {"id": 0, "rung": 0, "seconds_left": 0}
        task = Task(round=number, last_round=config["rounds"], seed=self._seed + number, **rest)
        steps = half.settings.steps_for(len(self._examples))
        work = FitConfig(task, offer, None, self._examples, steps, self._link)
        trained, _ = half.fit_plainly(half.model_from(offer), work)
        return list(trained.values()), len(self._examples), {}


def client(port, job=None):
    own = Training(job) if job else Idle()
    flwr.client.start_client(
        server_address=f"127.0.0.1:{port}", client=own.to_client(), insecure=True
    )


{"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
