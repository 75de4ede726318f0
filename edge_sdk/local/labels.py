"""Look a label up, in classes that an admin may have changed since the device last asked."""

from collections.abc import Callable
from contextlib import suppress

from edge_sdk.state.class_changes import own_label
from edge_sdk.state.folder import StateFolder
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.support.classes import ClassIndex, KnownClass
from fedfit_core.support.errors import DataError, FedfitError


class Labels:
    """`read_spec` asks the coordinator. It is called only for a label that seems to be wrong."""

    def __init__(self, state: StateFolder, read_spec: Callable[[], FederationSpec]) -> None:
        self._state, self._read_spec = state, read_spec
        self._enrolled: FederationSpec | None = None
        self._classes = ClassIndex(())

    def own_label(self, label: str | int) -> int:
        """The number under which the device keeps a sample. Its class may have been removed."""
        return own_label(self._state, self._find(label))

    def current_label(self, label: str | int) -> int:
        if self._find(label).removed:
            self._ask()
        if (known := self._find(label)).removed:
            raise DataError(f"an admin has removed the class {known.name!r}")
        return own_label(self._state, known)

    @property
    def has_seen_a_change(self) -> bool:
        """One that no run has followed yet."""
        return self._known().roster != self._state.saved.spec.class_index.roster

    def _find(self, label: str | int) -> KnownClass:
        try:
            number = self._known().number(label)
        except DataError:
            self._ask()
            number = self._classes.number(label)
        return self._classes.roster[number]

    def _known(self) -> ClassIndex:
        if (spec := self._state.saved.spec) is not self._enrolled:
            self._classes, self._enrolled = spec.class_index, spec
        return self._classes

    def _ask(self) -> None:
        with suppress(FedfitError):
            self._classes = self._read_spec().class_index
