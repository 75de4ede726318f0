"""Flower's stock FedAvg on a SuperLink, with clients that hand the model straight back."""

import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@server.main()
def run(grid, context):
    folder = Path(context.run_config["folder"])

    def after_round(_number, _arrays):
        with (folder / "times").open("a") as times:
            print(time.time(), file=times)

    initial = ArrayRecord(list(np.load(folder / "initial.npz").values()))
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=4, min_available_nodes=4)
    strategy.start(grid, initial, context.run_config["rounds"], evaluate_fn=after_round)


@client.train()
def train(message, _context):
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 10})}
    return Message(RecordDict(content), reply_to=message)
