"""The SDK's front door."""

import logging
import os
import platform
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np

from edge_sdk.budget import Budget
from edge_sdk.connection.http import HttpClient, clean_token
from edge_sdk.connection.transport import HttpTransport
from edge_sdk.data.added import AddedImage, describe_added, remove_added, save_added
from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.given import DataLike
from edge_sdk.engines import AUTO, checked_choice
from edge_sdk.personal.plan import DEFAULT_LEAN
from edge_sdk.resources.profile import read_profile
from edge_sdk.resources.sensors import TrainingConditions
from edge_sdk.run.control import QUICK_ATTEMPTS, Control, with_retries
from edge_sdk.run.corrector import Corrector
from edge_sdk.run.discretion import Demands
from edge_sdk.run.enrolment import Membership
from edge_sdk.run.labelling import Labelling
from edge_sdk.run.session import Session
from edge_sdk.run.thread import RunThread
from edge_sdk.sizing.measurements import thread_allowance
from edge_sdk.state.class_changes import own_label
from edge_sdk.state.files import export_file
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.served_model import ServedModel, require_known_format
from edge_sdk.status import RoundReport, Status, TrainingResult
from fedfit_core.messages.protocol import Enrolment
from fedfit_core.model.blueprint import ImageFormat
from fedfit_core.support.errors import DataError, InputError
from fedfit_core.support.files import expanded
from fedfit_export import Prediction, Predictor, Stream
from fedfit_export.inputs import modality_of
from fedfit_export.inputs.samples import SampleLike, Samples, checked_order

Value = TypeVar("Value")
PathLike = str | os.PathLike[str]

_NAMELESS = "device"

logger = logging.getLogger(__name__)


class Device:
    """One device in a federation. It touches the network only when a call needs it.

    `token` is the federation's join token, needed until `state_dir` holds the enrolment.
    Admins see its `name`. That is by default its host name, unless `share_host_name` is false.
    Training waits while the processor is at `max_celsius`, while an unplugged battery is below
    `min_battery_percent`, and while `may_train` returns false. Callbacks run on the thread
    that trains.

    `lean` is how far the personal model favours this device's own mix of classes, from 0, which
    serves the shared model as it is, to 1. `engine` is `onnx`, `torch` or `torch-gpu`; by default
    it is the better of the first two, as measured. `channel_order` is that of the app's arrays:
    "bgr" for OpenCV's.

    With `max_epsilon` or `require_secure_aggregation`, it trains only in a federation that protects
    its images so well, and otherwise raises `PrivacyError`.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        state_dir: PathLike = "fedfit-state",
        budget: Budget | None = None,
        name: str | None = None,
        share_host_name: bool = True,
        ca_file: PathLike | None = None,
        max_celsius: float | Literal["auto"] | None = "auto",
        min_battery_percent: float | None = 30.0,
        may_train: Callable[[], bool] | None = None,
        lean: float = DEFAULT_LEAN,
        engine: str = AUTO,
        channel_order: str = "rgb",
        max_epsilon: float | None = None,
        require_secure_aggregation: bool = False,
        on_status: Callable[[Status], None] | None = None,
        on_round: Callable[[RoundReport], None] | None = None,
    ) -> None:
        lean, engine = _checked_lean(lean), checked_choice(engine)
        demands = Demands(max_epsilon, require_secure_aggregation)
        self._channel_order = checked_order(channel_order)
        join_token = clean_token(token) if token else None
        self._budget = budget or Budget()
        threads = thread_allowance(self._budget, read_profile())
        self._on_status = on_status
        guard = TrainingConditions(max_celsius, min_battery_percent, may_train)
        self._control = Control(guard.obstacle, self._announce)
        self._client = HttpClient(url, interrupt=self._control.check, ca_file=ca_file)
        if self._client.is_exposed:
            logger.warning(
                "%s is plain HTTP: others on the network can read it", self._client.label
            )
        transport = HttpTransport(self._client)
        self._state = StateFolder(Path(state_dir))
        name = name or (None if share_host_name else _NAMELESS)
        self._membership = Membership(
            transport,
            self._state,
            join_token,
            name or platform.node() or _NAMELESS,
            renames=bool(name),
        )
        self._model = ServedModel(self._state, self._budget, threads, self._channel_order)
        self._corrector = Corrector(self._state, self._budget.file_bytes, self._model.follow_state)
        self._thread = RunThread(self._control, self._release)
        self._labelling = Labelling(self._enrolment, partial(HttpClient, url, ca_file=ca_file))
        self._session = Session(
            self._state,
            transport,
            self._membership,
            self._control,
            self._thread,
            self._budget,
            threads,
            lean,
            engine,
            demands,
            self._channel_order,
            coordinator=self._client.label,
            labelling=self._labelling,
            on_round=partial(_call_safely, on_round),
            on_model=self._corrector.follow,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def train(
        self,
        data: DataLike | None = None,
        *,
        rounds: int | None = None,
        timeout: float | None = None,
    ) -> TrainingResult:
        """Take part in `rounds` rounds, or until the federation finishes, then personalise.

        `data` is a folder of class folders, a table of paths and labels, a zip, an `.npz`, a pair
        of images and labels, or a data set. Images from `add` count too.
        With `rounds=0` this only fetches and personalises a model.
        Raises `WaitTimeoutError` after `timeout` seconds; nothing done by then is lost.
        Raises `StoppedError` if `stop` is called meanwhile.
        """
        _check_run(rounds, timeout)
        return self._thread.run(
            partial(self._session.take_part, data, rounds, follows=False), timeout
        )

    def start(self, data: DataLike | None = None, *, rounds: int | None = None) -> None:
        """Like `train`, in a background thread. It picks up images that are added meanwhile.

        It outlasts any trouble that can pass. Without `rounds`, it rests once the federation has
        finished, and goes on if that is extended.
        """
        _check_run(rounds, None)
        if isinstance(data, str | os.PathLike) and not os.path.exists(expanded(data)):  # noqa: PTH110
            raise DataError(f"there is no folder or file {data}")
        self._thread.start(partial(self._session.take_part, data, rounds, follows=True))

    def wait(self, timeout: float | None = None) -> TrainingResult | None:
        """Wait until background training ends or the federation finishes.

        Raises what ended it, and returns None if it was stopped.
        """
        return self._thread.wait(timeout)

    def pause(self) -> None:
        """Hold training still, within a step. Predictions go on."""
        self._control.paused = True

    def resume(self) -> None:
        self._control.paused = False

    def stop(self) -> None:
        """End training and its worker. A round's unfinished work is given back."""
        self._thread.stop()

    def close(self) -> None:
        """Stop, and release the state folder."""
        self._thread.close()

    @property
    def status(self) -> Status:
        saved = self._state.saved
        model = saved.model.info if saved.model else None
        return Status(
            *self._control.activity,
            saved.rounds_trained,
            model,
            self._thread.error,
            self._control.fraction,
        )

    @property
    def epsilon_spent(self) -> float:
        """Under differential privacy, over the life of the state folder."""
        return self._state.ledger.epsilon_spent

    def predict(self, image: SampleLike) -> Prediction:
        """Classify a path, an open file, encoded bytes, a PIL image or an array.

        A signal's array may come with its rate, as `(samples, rate)`.

        It is safe from any thread, works offline and never waits for training. Only a device that
        has no model yet fetches one first.
        """
        return self._predictor().predict(image)

    def stream(self, **options: Any) -> Stream:
        """For sound or motion as it comes, with the options of `Stream`. It follows new models."""
        return Stream(self._predictor, **options)

    def export(self, path: PathLike) -> Path:
        """Write the model in use as one self-contained ONNX file.

        A path that ends in `.safetensors` gets that format instead, for `load_module`.
        """
        require_known_format(target := expanded(path))
        self._corrector.apply()
        content = self._thread.obtain(self._model.read, self._fetch_model)
        if target.suffix.lower() == ".safetensors":
            from fedfit_core.formats.model_file import encode_model
            from fedfit_export.graph import model_in

            model, info = model_in(content, self._enrolment().spec)
            content = encode_model(model, info.classes)
        export_file(target, content)
        return target

    def add(self, image: SampleLike, label: str | int | None = None) -> None:
        """Keep an image for training, with a class name or number. Safe while training runs.

        The model in use follows within seconds. Adding the same image again corrects its label.
        """
        state, wanted = self._state, self._enrolment().spec.blueprint.image
        own = (
            UNLABELLED if label is None else own_label(state, self._labelling.current_class(label))
        )
        examples = self._examples_in(image, wanted)
        file = save_added(state.added_images, modality_of(wanted), examples, own)
        self._control.has_new_images = True
        if label is not None:
            self._corrector.note(file)

    def added(self) -> list[AddedImage]:
        """What `add` has kept, the latest last. Each is a pair of a file and its label."""
        state, saved = self._state, self._state.saved
        if saved.enrolment is None:
            return []
        return describe_added(state.added_images, saved.labels, saved.enrolment.spec.class_index)

    def remove(self, image: SampleLike) -> None:
        """Take back an added image, and wait until the personal model is rebuilt without it."""
        state = self._state
        spec = state.saved.enrolment and state.saved.enrolment.spec
        examples = self._examples_in(image, spec.blueprint.image) if spec else None
        if examples is None or not remove_added(state.added_images, examples):
            raise DataError(
                "this image was not added. To forget one of the data, take it out of the data"
            )
        self._corrector.start_over([added.image for added in self.added()])
        self._thread.interject(partial(self._session.rebuild, forgetting=True))

    def refresh(self) -> None:
        """Rebuild the personal model from the images as they are now, and wait for it.

        It needs no coordinator, once the device has a model. A round's unfinished work is redone.
        """
        self._thread.interject(self._session.rebuild)

    def rejoin(self) -> None:
        """Enrol as a new device with the join token, after a revocation or in another federation.

        Added images stay, with their labels matched by the class's name.
        """
        self._thread.run(
            partial(with_retries, self._membership.rejoin, self._control, QUICK_ATTEMPTS), None
        )
        self._model.forget()

    def _examples_in(self, image: SampleLike, wanted: ImageFormat) -> Samples:
        return np.stack(list(modality_of(wanted, self._channel_order).examples(image)))

    def _predictor(self) -> Predictor:
        return self._model.loaded or self._thread.obtain(self._model.load, self._fetch_model)

    def _enrolment(self) -> Enrolment:
        return self._thread.obtain(lambda: self._state.saved.enrolment, self._session.enrol)

    def _fetch_model(self) -> TrainingResult:
        return self._session.take_part(None, 0, follows=False)

    def _release(self) -> None:
        self._corrector.apply()
        self._client.close()
        self._state.close()

    def _announce(self) -> None:
        _call_safely(self._on_status, self.status)


def _checked_lean(lean: object) -> float:
    if isinstance(lean, Real) and 0 <= float(lean) <= 1:
        return float(lean)
    raise InputError(f"lean must be a number from 0 to 1, not {lean!r}")


def _check_run(rounds: int | None, timeout: float | None) -> None:
    if rounds is not None and not (isinstance(rounds, Integral) and rounds >= 0):
        raise InputError(f"rounds must be a whole number from 0 up, not {rounds!r}")
    if timeout is not None and not timeout > 0:
        raise InputError(f"timeout must be above 0 seconds, not {timeout!r}")


def _call_safely(callback: Callable[[Value], None] | None, value: Value) -> None:
    if callback:
        try:
            callback(value)
        except Exception:
            logger.exception("a callback failed; training goes on")
