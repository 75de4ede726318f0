"""Put a correction into the model in use at once, whatever the run and the network are doing.

This takes a few forward passes, so it needs no worker. The next personal model learns from it.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice, repeat
from pathlib import Path

from edge_sdk.data.added import index_of
from edge_sdk.state.blobs import MODEL_SUFFIX
from edge_sdk.state.folder import StateFolder
from fedfit_core.support.errors import DataError, FedfitError
from fedfit_export import ModelInfo
from fedfit_export.inputs.samples import Samples

logger = logging.getLogger(__name__)

# Images that are added in a row then share one new file.
_GATHERING_SECONDS = 0.5
_MOST_WINDOWS = 64


class Corrector:
    def __init__(
        self, state: StateFolder, most_bytes: int | None, on_model: Callable[[], None]
    ) -> None:
        self._state, self._most_bytes, self._on_model = state, most_bytes, on_model
        self._noting, self._applying = threading.Lock(), threading.RLock()
        self._is_applied: dict[Path, bool] = {}
        """For the corrections that no personal model has learnt from yet."""
        self._timer: threading.Timer | None = None

    def note(self, file: Path) -> None:
        with self._noting:
            self._is_applied.pop(file, None)
            self._is_applied[file] = False
            if self._timer is None:
                self._timer = threading.Timer(_GATHERING_SECONDS, self.apply)
                # So that an app which ends right after a correction still keeps its effect.
                self._timer.daemon = False
                self._timer.start()

    def follow(self, learnt_from: Collection[str]) -> None:
        """A new personal model lacks the corrections that came while it was being made."""
        with self._applying:
            with self._noting:
                left = (file for file in self._is_applied if str(file) not in learnt_from)
                self._is_applied = dict.fromkeys(left, False)
            self.apply()
            self._on_model()

    def start_over(self, files: list[Path]) -> None:
        """Keep only these corrections, in a model that is to be replaced as soon as it can be."""
        with self._applying:
            with self._state.changing:
                self._state.commit(model=self._state.saved.withdrawn_model)
            if self._correct(files, keeps_earlier=False):
                self._on_model()

    def apply(self) -> None:
        with self._applying:
            with self._noting:
                if self._timer:
                    self._timer.cancel()
                files = [file for file, is_applied in self._is_applied.items() if not is_applied]
                self._is_applied, self._timer = dict.fromkeys(self._is_applied, True), None
            try:
                if files and self._correct(files):
                    self._on_model()
            except FedfitError as error:
                logger.warning("a correction has to wait for the next model: %s", error)

    def _correct(self, files: list[Path], *, keeps_earlier: bool = True) -> bool:
        state = self._state
        with state.changing:
            model, content = state.saved.model, state.read_model()
        if not (model and content):
            return False
        from fedfit_export.corrections import MOST_CHECKED, with_corrections, without_corrections

        corrections = self._labelled(files[-MOST_CHECKED:], model.info)
        base = content if keeps_earlier else without_corrections(content)
        corrected = with_corrections(base, corrections, most_bytes=self._most_bytes)
        with state.changing:
            now = state.saved.model
            if corrected == content or now is None or now.file != model.file:
                return False
            file = state.write_blob(corrected, MODEL_SUFFIX)
            state.commit(model=now.model_copy(update={"file": file}))
        return True

    def _labelled(self, files: list[Path], model: ModelInfo) -> Iterator[tuple[Samples, int]]:
        classes = model.class_index
        for file in files:
            if (index := index_of(file, self._state.saved.labels, classes)) >= 0:
                # It may have been removed or relabelled since.
                with suppress(DataError):
                    yield from zip(
                        islice(model.modality().examples(file), _MOST_WINDOWS), repeat(index)
                    )
