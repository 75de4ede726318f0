"""Run one piece of a device's work at a time, in the caller's thread or in the background."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from edge_sdk.run.control import Control
from edge_sdk.status import Phase, TrainingResult
from fedfit_core.support.errors import FedfitError, StateError, StoppedError, WaitTimeoutError

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

_FIRST_MODEL_SECONDS = 120.0


class RunThread:
    def __init__(self, control: Control, release: Callable[[], None]) -> None:
        """`release` is called once the runner is closed and no work needs its resources."""
        self._control, self._release = control, release
        self._changed = threading.Condition()
        self._owner: threading.Thread | None = None
        self._is_fetching = False
        self._closed = self._is_resting = self._has_rested = False
        self._process = os.getpid()
        self._background_result: TrainingResult | None = None
        self._errands: list[tuple[Callable[[], None], Future[None]]] = []
        self.error: Exception | None = None

    def run(self, work: Callable[[], Result], timeout: float | None) -> Result:
        self._claim(threading.current_thread(), timeout)
        return self._perform(work)

    def start(self, work: Callable[[], TrainingResult]) -> None:
        def keep_result() -> None:
            self._background_result = work()

        def in_background() -> None:
            with suppress(Exception):  # `_perform` has kept it for `wait` and the status.
                self._perform(keep_result, on_error=_log_ending)

        thread = threading.Thread(target=in_background, name="fedfit-training", daemon=True)
        self._claim(thread, None)
        thread.start()

    def set_resting(self, result: TrainingResult | None) -> None:
        """With a result, the run counts as over: `wait` returns, and other work may replace it."""
        with self._changed:
            self._background_result, self._is_resting = result, result is not None
            self._has_rested |= self._is_resting
            self._changed.notify_all()

    def obtain(self, read: Callable[[], Result | None], make: Callable[[], object]) -> Result:
        """What `read` gives, once it exists. A run under way will make it; else `make` runs now."""
        give_up_at = time.monotonic() + _FIRST_MODEL_SECONDS
        while (value := read()) is None:
            with self._changed:
                if self._owner is threading.current_thread():
                    raise StateError("this callback came before the device had joined")
                if self._owner:
                    if time.monotonic() > give_up_at:
                        raise WaitTimeoutError(f"still joining: {self._control.activity[1]}")
                    self._changed.wait(0.05)
                    continue
                self._claim(threading.current_thread(), _FIRST_MODEL_SECONDS, is_fetching=True)
            self._perform(make)
        return value

    def interject(self, work: Callable[[], None]) -> None:
        """Do it now. A run under way steps aside for it, and then begins again.

        On the run's own thread, as in a callback, this cannot wait for it.
        """
        done, thread = Future[None](), threading.current_thread()
        with self._changed:
            if self._owner and not self._is_inherited():
                self._errands.append((work, done))
                self._control.wants_restart = True
                if self._owner is thread:
                    done.add_done_callback(_log_failure)
                    return
                self._changed.wait_for(lambda: done.done() or self._owner is None)
            if not done.done():
                self._errands = [errand for errand in self._errands if errand[1] is not done]
                self._claim(thread, None, is_fetching=True)
        if done.done():
            done.result()
        else:
            self._perform(work)

    def run_errands(self) -> None:
        """On the run's thread, once it has stepped aside."""
        with self._changed:
            errands, self._control.wants_restart = list(self._errands), False
        for work, done in errands:
            try:
                work()
            except (StoppedError, WaitTimeoutError):
                raise
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)
            with self._changed:
                self._errands.remove((work, done))
                self._changed.notify_all()

    def wait(self, timeout: float | None) -> TrainingResult | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._owner is None or self._is_resting, timeout):
                phase, detail = self._control.activity
                raise WaitTimeoutError(f"still {phase} after {timeout:g} s: {detail}")
            if self.error:
                raise self.error
            return self._background_result

    def stop(self) -> None:
        if self._is_inherited():
            return
        with self._changed:
            owner = self._owner
            self._control.stop()
            # From a callback or a signal handler, the run can only end after this returns.
            if owner not in (None, threading.current_thread()):
                self._changed.wait_for(lambda: self._owner is not owner)

    def close(self) -> None:
        if self._is_inherited():
            return
        with self._changed:
            self._closed = True
            if self._owner:
                self.stop()
            else:
                self._release()

    def _is_inherited(self) -> bool:
        """In a forked child, the run's thread is missing, and the folder's lock is the parent's."""
        return os.getpid() != self._process

    def _claim(
        self, thread: threading.Thread, timeout: float | None, *, is_fetching: bool = False
    ) -> None:
        if self._owner and self._is_inherited():
            raise StateError("this device is training in the parent process")
        self._process = os.getpid()
        with self._changed:
            # It may have woken by now, but the app has been told that it is over.
            if self._has_rested:
                self.stop()
            self._changed.wait_for(lambda: not self._is_fetching or self._owner is thread)
            if self._closed:
                raise StateError("this device has been closed")
            if self._owner:
                raise StateError("this device is training already; stop() it first")
            self._owner, self._is_fetching = thread, is_fetching
            self.error = None
            if not is_fetching:
                self._background_result = None
            self._control.begin(timeout)

    def _perform(
        self, work: Callable[[], Result], on_error: Callable[[Exception], None] = lambda _: None
    ) -> Result:
        try:
            return work()
        except StoppedError:
            raise
        except Exception as error:
            self.error = error
            on_error(error)
            raise
        finally:
            try:
                self._report_ending()
            finally:
                self._let_go()

    def _report_ending(self) -> None:
        if self.error:
            self._control.report(Phase.FAILED, str(self.error))
        else:
            self._control.report(Phase.IDLE, "not running")

    def _let_go(self) -> None:
        with self._changed:
            self._owner = None
            self._is_fetching = self._is_resting = self._has_rested = False
            self._changed.notify_all()
            if self._closed:
                self._release()


def _log_failure(done: Future[None]) -> None:
    if error := done.exception():
        logger.warning("could not rebuild the model: %s", error)


def _log_ending(error: Exception) -> None:
    logger.error(
        "background training ended: %s", error, exc_info=not isinstance(error, FedfitError)
    )
