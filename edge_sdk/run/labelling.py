"""Look a label up, in classes that an admin may have changed since the device last asked."""

import time
from collections.abc import Callable
from contextlib import suppress

from edge_sdk.connection.http import HttpClient
from edge_sdk.connection.transport import HttpTransport
from fedfit_core.messages.protocol import Enrolment
from fedfit_core.support.classes import ClassIndex, KnownClass
from fedfit_core.support.errors import DataError, FedfitError, WaitTimeoutError

_PATIENCE_SECONDS = 3.0


class Labelling:
    """`connect` makes a client of its own, as a run may be using the other."""

    def __init__(
        self,
        enrolment: Callable[[], Enrolment],
        connect: Callable[[Callable[[], None]], HttpClient],
    ) -> None:
        self._enrolment, self._connect = enrolment, connect
        self._made_for: Enrolment | None = None
        self._classes = ClassIndex(())

    def known_class(self, label: str | int) -> KnownClass:
        """It may have been removed."""
        try:
            number = self._known().number(label)
        except DataError:
            self._ask()
            number = self._classes.number(label)
        return self._classes.roster[number]

    def current_class(self, label: str | int) -> KnownClass:
        if self.known_class(label).removed:
            self._ask()
        if (known := self.known_class(label)).removed:
            raise DataError(f"an admin has removed the class {known.name!r}")
        return known

    @property
    def has_seen_a_change(self) -> bool:
        """One that no run has followed yet."""
        return self._known().roster != self._enrolment().spec.class_index.roster

    def _known(self) -> ClassIndex:
        if (enrolment := self._enrolment()) is not self._made_for:
            self._classes, self._made_for = enrolment.spec.class_index, enrolment
        return self._classes

    def _ask(self) -> None:
        give_up_at = time.monotonic() + _PATIENCE_SECONDS

        def interrupt() -> None:
            if time.monotonic() > give_up_at:
                raise WaitTimeoutError

        with suppress(FedfitError), self._connect(interrupt) as client:
            spec = HttpTransport(client).read_spec(self._enrolment().device_token)
            self._classes = spec.class_index
