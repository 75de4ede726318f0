"""The device's images, kept in step with its files."""

import hashlib
import time
from dataclasses import replace
from typing import Any, NamedTuple

from edge_sdk import jobs
from edge_sdk.data.added import index_named, list_added
from edge_sdk.data.cache import FORGOTTEN
from edge_sdk.data.examples import Examples, LocalSamples
from edge_sdk.data.folders import FOR_TRAINING
from edge_sdk.data.location import Location, Remarks, log_warnings, warn_of_skipped
from edge_sdk.data.sources import Source, list_sources
from edge_sdk.run.control import Control
from edge_sdk.sizing.sizer import Sizer
from edge_sdk.state.files import writing
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept
from edge_sdk.status import Phase
from edge_sdk.worker.link import Worker
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods import method_named
from fedfit_core.support.classes import REMOVED
from fedfit_core.support.errors import DataError
from fedfit_core.support.wording import amount
from fedfit_export.inputs import modality_of

_FIRST_RELOAD_SECONDS = 30.0


class Listing(NamedTuple):
    sources: list[Source]
    remarks: Remarks
    stamp: str
    """Changes when a file is added, changed or removed."""

    @classmethod
    def of(
        cls, path: Location | None, state: StateFolder, spec: FederationSpec, *, skip_strays: bool
    ) -> "Listing":
        if path and state.path.is_relative_to(path):
            raise DataError(f"the state folder must lie outside the data folder {path}")
        remarks, classes = Remarks(), spec.class_index
        how: dict[str, Any] = {
            "skip_strays": skip_strays,
            "is_sample": modality_of(spec.blueprint.image).may_be_sample,
        }
        sources = list_sources(path, classes, remarks, splits=FOR_TRAINING, **how) if path else []
        if path == state.given_images:
            indices = tuple(index_named(names, classes) for names in state.saved.labels)
            sources = [source._replace(indices=indices) for source in sources]
        sources += list_added(state.added_images, state.saved.labels, classes)
        stamp = hashlib.sha256(ascii((sources, remarks.skipped)).encode()).hexdigest()
        return cls(sources, remarks, stamp)


class Library:
    def __init__(
        self,
        spec: FederationSpec,
        state: StateFolder,
        worker: Worker,
        sizer: Sizer,
        control: Control,
    ) -> None:
        self._spec, self._state, self._worker = spec, state, worker
        self._sizer, self._control = sizer, control
        self._keeps_updates = method_named(spec.method).keeps_updates
        self.images: LocalSamples | None = None
        self.stamp: str | None = None
        self.added_files = frozenset[str]()
        self.listing_seconds = self._loaded_at = self._reload_seconds = 0.0
        self._notices: tuple[str, ...] = ()

    @property
    def examples(self) -> Examples | None:
        """What there is to train on."""
        return (self.images.training.labelled() or None) if self.images else None

    def load(self, path: Location | None, *, skip_strays: bool = False) -> None:
        """It only lists the files, unless one has been added, changed or removed."""
        began, state = time.thread_time(), self._state
        sources, remarks, stamp = Listing.of(path, state, self._spec, skip_strays=skip_strays)
        self.listing_seconds, is_first = time.thread_time() - began, self.stamp is None
        # A file that could not be read may have been away only for a moment.
        is_whole = len(self.images or ()) >= sum(one.label != REMOVED for one in sources)
        is_whole &= not (self.images and self.images.has_unread_files)
        if stamp != self.stamp:
            self._reload_seconds = _FIRST_RELOAD_SECONDS
        elif is_whole or time.monotonic() < self._loaded_at + self._reload_seconds:
            return
        else:
            self._reload_seconds *= 4
        self._loaded_at, self.images, self.stamp = time.monotonic(), None, stamp
        self.added_files = frozenset(source.path for source in sources if source.is_added)
        notices, has_forgotten = tuple(remarks.skipped), False
        if sources or state.image_cache.exists():
            self._control.report(Phase.LOADING, amount(len(sources), "file"))
            self._sizer.before_light_work()
            try:
                images = self._worker.run(
                    jobs.load_images, self._spec, state.image_cache, sources, is_first, bool(path)
                )
                notices = (*images.skipped, *remarks.skipped)
                remarks.warnings += images.warnings
                self.images = replace(images, skipped=notices) if sources else None
            finally:
                has_forgotten = self._follow_forgetting()
        kept, is_bare = state.saved.kept, self._keeps_updates and not self.examples
        # A masked sum cannot be taken back. Taking back a noisy one would show that images went.
        is_bare &= not self._spec.privacy.is_on
        if is_bare and (has_forgotten or (path and kept.digest)):
            state.commit(kept=Kept(is_retracted=True), pending=None)
        elif self.examples and kept.is_retracted:
            state.commit(kept=Kept())
        warn_of_skipped(sorted(set(notices) - set(self._notices)))
        log_warnings(one for one in remarks.warnings if one not in self._notices)
        self._notices = (*notices, *remarks.warnings)

    def _follow_forgetting(self) -> bool:
        """Give up what was made from an image that has gone, and can be made again without it."""
        state = self._state
        if not (marker := state.image_cache / FORGOTTEN).exists():
            return False
        with state.changing, writing(marker):
            pending = state.saved.pending
            is_final = self._spec.privacy.epsilon or (pending and pending.may_be_in_a_sum)
            pending = None if self._keeps_updates and not is_final else pending
            state.commit(model=state.saved.withdrawn_model, pending=pending)
            marker.unlink()
        return True
