"""Compute devices' jobs on Ray. Each carries its images, so nodes need no shared disk."""

import logging
import os
import socket
from collections.abc import Callable
from typing import Any, Concatenate
from unittest.mock import patch
from urllib.parse import urlsplit

from edge_sdk.worker.link import Arguments, Link, Result, as_fedfit_error
from edge_sdk.worker.process import worker_environment
from fedfit_core.support.errors import (
    FedfitError,
    MissingExtraError,
    StoppedError,
    UnreachableError,
    WorkerError,
)
from fedfit_core.support.extras import install_command

_OBJECT_STORE_BYTES = 512 * 2**20


class RayBackend:
    """With no address it starts a Ray of its own, which listens on loopback only."""

    def __init__(self, address: str | None, slots: int | None) -> None:
        self._ray = connect(address, slots)
        self._stopped = False
        self._remote = self._ray.remote(num_cpus=1)(_run_job)
        self.slots = slots or max(1, int(self._ray.cluster_resources().get("CPU", 1)))

    def run(
        self,
        job: Callable[Concatenate[Link, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        task = None
        while not self._stopped:
            task = task or self._remote.remote(job, args, kwargs)
            try:
                answer: Result | FedfitError = self._ray.get(task, timeout=0.2)
            except self._ray.exceptions.GetTimeoutError:
                continue
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise WorkerError(
                    f"Ray could not run a job ({cause}). Every node needs this release of fedfit, "
                    "with the train and ray extras"
                ) from error
            if isinstance(answer, FedfitError):
                raise answer
            return answer
        raise StoppedError("the simulation was stopped")

    def interrupt(self) -> None:
        self._stopped = True

    def stop(self) -> None:
        self.interrupt()
        self._ray.shutdown()


def connect(address: str | None, cores: int | None) -> Any:
    """Returns the `ray` module, which reads these variables as it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    common: dict[str, Any] = {
        "runtime_env": {"env_vars": worker_environment(threads=1)},
        "logging_level": logging.ERROR,
        "log_to_driver": False,
    }
    if address:
        try:
            _knock(address)
            ray.init(address, **common)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise UnreachableError(f"cannot use the Ray cluster at {address}: {error}") from error
        return ray
    try:
        from ray._private.node import Node

        Node.start_api_server  # noqa: B018
    except (ImportError, AttributeError) as error:
        advice = f"install a Ray that fedfit knows: {install_command('ray')}"
        raise MissingExtraError(f"Ray {ray.__version__} cannot be kept quiet; {advice}") from error
    # Even with statistics and dashboard off, this process would probe cloud metadata addresses.
    with patch.object(Node, "start_api_server", _start_nothing):
        ray.init("local", num_cpus=cores, object_store_memory=_OBJECT_STORE_BYTES, **common)
    return ray


def _knock(address: str) -> None:
    """Ray itself takes minutes to give up on a mistyped address."""
    target = urlsplit(address if "://" in address else f"//{address}")
    if target.port:
        socket.create_connection((target.hostname, target.port), timeout=5).close()


def _start_nothing(node: Any, **_: object) -> None:
    node._webui_url = None


def _run_job(job: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return job(Link(), *args, **kwargs)
    except Exception as error:
        return as_fedfit_error(error)
