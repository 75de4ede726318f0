"""The model that answers predictions, swapped whole when a better one is saved."""

import threading

from edge_sdk.state import StateFolder
from fedfit_export import Predictor


class ServedModel:
    """Loads on first use, so that an app that only trains never pays for ONNX Runtime."""

    def __init__(self, state: StateFolder, threads: int) -> None:
        self._state, self._threads = state, threads
        self._loading = threading.Lock()
        self._file: str | None = None
        self.loaded: Predictor | None = None
        """Read without a lock: a prediction keeps the model that it started with."""

    def load(self) -> Predictor | None:
        with self._loading:
            saved = self._state.saved.model
            if saved and saved.file != self._file and (content := self._state.read_model()):
                self.loaded, self._file = Predictor(content, threads=self._threads), saved.file
            return self.loaded

    def follow_state(self) -> None:
        with self._loading:
            in_use = self.loaded is not None
        if in_use:
            self.load()
