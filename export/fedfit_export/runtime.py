"""ONNX Runtime as a quiet guest: no telemetry, no spinning, and only the threads it is given."""

import os
import threading
from functools import cache
from typing import Any

_TELEMETRY_SWITCH = "ORT_DISABLE_TELEMETRY"
_import_lock, _flushes = threading.Lock(), threading.Event()

# Below this, handing work to another thread costs more than it saves.
_MACS_PER_THREAD = 50_000_000


@cache
def onnxruntime() -> Any:
    """Import it with telemetry off. It reads the switch once, so the environment is put back."""
    with _import_lock:
        before = os.environ.get(_TELEMETRY_SWITCH)
        os.environ[_TELEMETRY_SWITCH] = "1"
        try:
            import onnxruntime as module
        finally:
            if before is None:
                del os.environ[_TELEMETRY_SWITCH]
            else:
                os.environ[_TELEMETRY_SWITCH] = before
    # For Windows' own tracing, and for an app that imported it before us.
    module.disable_telemetry_events()
    return module


def flush_denormals() -> None:
    """For a process of our own. Weight decay makes denormals, which are many times slower.

    The runtime sets that for the calling thread only as the first session opens, so all must ask.
    """
    _flushes.set()


def open_session(onnx_bytes: bytes, threads: int) -> Any:
    return _open(onnx_bytes, _options(threads))


def open_training_session(onnx_bytes: bytes, threads: int) -> Any:
    """It runs the nodes as they are written, and frees each value after its last use.

    The runtime's own planning would hold half as much memory again, in each of a ladder's sessions.
    """
    runtime, options = onnxruntime(), _options(threads)
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = runtime.ExecutionOrder.PRIORITY_BASED
    return _open(onnx_bytes, options)


def _options(threads: int) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", str(int(_flushes.is_set())))
    options.log_severity_level = 4
    return options


def _open(onnx_bytes: bytes, options: Any) -> Any:
    return onnxruntime().InferenceSession(onnx_bytes, options, providers=["CPUExecutionProvider"])


def useful_threads(macs: int, most: int) -> int:
    """How many threads speed up a single prediction."""
    return max(1, min(most, macs // _MACS_PER_THREAD))
