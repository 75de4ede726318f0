"""The model that answers predictions, swapped whole when a better one is saved."""

import logging
import math
import threading
from functools import partial
from pathlib import Path

from edge_sdk.budget import Budget, serving_limits
from edge_sdk.state.folder import StateFolder
from fedfit_core.support.errors import InputError
from fedfit_export import Predictor

logger = logging.getLogger(__name__)

_OTHERS_FORMATS = (".pt", ".pth", ".ckpt", ".bin", ".tflite", ".h5", ".keras", ".pb", ".pkl")


def require_known_format(path: Path) -> None:
    """ONNX under such a name would only fail later, in some other program."""
    if path.suffix.lower() in _OTHERS_FORMATS:
        raise InputError(f"a model is exported as .onnx or .safetensors, not as {path.suffix}")


class ServedModel:
    """Loads on first use, so that an app that only trains never pays for ONNX Runtime."""

    def __init__(
        self, state: StateFolder, budget: Budget, threads: int, channel_order: str
    ) -> None:
        self._state, self._budget = state, budget
        self._open = partial(Predictor, threads=threads, channel_order=channel_order)
        self._loading = threading.Lock()
        self._file: str | None = None
        self.loaded: Predictor | None = None
        """Read without a lock: a prediction keeps the model that it started with."""

    def read(self) -> bytes | None:
        """The ONNX file. An offline device is better off with an oversized one than with none."""
        if saved := self._state.saved.model:
            for name, limit in serving_limits(self._budget).items():
                if limit < saved.fits.get(name, math.inf):
                    logger.warning(
                        "the saved model predates %s=%g and may exceed it until the next "
                        "train() or start()",
                        name,
                        limit,
                    )
        return self._state.read_model()

    def load(self) -> Predictor | None:
        with self._loading:
            saved = self._state.saved.model
            if saved and saved.file != self._file and (content := self.read()):
                self.loaded, self._file = self._open(content), saved.file
            return self.loaded

    def forget(self) -> None:
        with self._loading:
            self.loaded = self._file = None

    def follow_state(self) -> None:
        with self._loading:
            in_use = self.loaded is not None
        if in_use:
            self.load()
