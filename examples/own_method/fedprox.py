"""FedProx (Li and others, 2020) with a server learning rate, as a method outside fedfit.

`pip install .` here, on the coordinator and on each device. Then:
fedfit create NAME --classes a,b --method fedprox --set pull=0.1
"""

from pydantic import Field

from fedfit_core.methods import Method, TrainingSettings


class Settings(TrainingSettings):
    pull: float = Field(default=0.01, ge=0, description="Towards the weights that a round began at")
    server_rate: float = Field(default=1, gt=0)


METHOD = Method(Settings)
