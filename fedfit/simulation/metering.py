"""Run a device's job on a clock that its arithmetic advances, so that times repeat exactly."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from edge_sdk.worker import jobs
from edge_sdk.worker.link import Link
from fedfit.simulation.speed import PASSES_A_STEP, Speed
from fedfit_core.blueprint import Conv, Linear


class Metered(NamedTuple):
    value: Any
    simulated_seconds: float
    cpu_seconds: float


def run_metered(link: Link, speed: Speed, job: Callable[..., Any], *args: Any) -> Metered:
    from torch.nn.modules.module import register_module_forward_hook

    jobs.start_torch(link)
    meter, began = _Meter(speed), time.process_time()
    with register_module_forward_hook(meter.observe):
        value = job(meter, *args)
    return Metered(value, meter.now(), time.process_time() - began)


class _Meter(Link):
    """Counts the convolutions and dense layers that really run, whatever the method."""

    def __init__(self, speed: Speed) -> None:
        from edge_sdk.training.network import Network

        self._speed, self._network_type = speed, Network
        self._seconds, self._forward_macs, self._all_macs = 0.0, 0, 0

    def now(self) -> float:
        return self._seconds

    def observe(self, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        node = getattr(module, "node", None)
        if isinstance(node, Conv | Linear):
            fan_in = arguments[0][0].shape[1]
            if isinstance(node, Conv):
                per_filter = fan_in if node.groups == 1 else module.weight.shape[1]
                fan_in = per_filter * math.prod(node.kernel)
            learns = output.requires_grad and next(module.parameters()).requires_grad
            self._forward_macs += output.numel() * fan_in
            self._all_macs += output.numel() * fan_in * (1 + output.requires_grad + learns)
        elif isinstance(module, self._network_type):
            step = len(output) * self._speed.seconds_an_image(self._forward_macs / len(output))
            self._seconds += step * self._all_macs / (PASSES_A_STEP * self._forward_macs)
            self._forward_macs = self._all_macs = 0
