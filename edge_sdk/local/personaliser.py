"""Make the latest version this device's own, and keep it if it is no worse."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from edge_sdk import jobs
from edge_sdk.learning.features import FeatureStore
from edge_sdk.local.dataset import Dataset
from edge_sdk.local.model import LocalModel
from edge_sdk.methods import device_half
from edge_sdk.personal.plan import PersonalRequest, PersonalResult, Served
from edge_sdk.sizing.sizer import Sizer
from edge_sdk.state.blobs import MODEL_SUFFIX
from edge_sdk.state.saved import SavedModel, SharedModel
from edge_sdk.status import Phase
from edge_sdk.worker.link import Worker
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.support.errors import BudgetError, OutOfMemoryError, WorkerError

Fetch = Callable[[int], Served | None]
"""From a rung to the global model at that size, if it can be had."""

logger = logging.getLogger(__name__)

_DETAIL = "fitting a model to this device"


class Personaliser:
    def __init__(
        self,
        spec: FederationSpec,
        local: LocalModel,
        dataset: Dataset,
        worker: Worker,
        sizer: Sizer,
        serving_budget: dict[str, float],
        lean: float,
        threads: int,
        report: Callable[[Phase, str], None],
    ) -> None:
        self._spec, self._local, self._state, self._dataset = spec, local, local.state, dataset
        self._worker, self._sizer, self._report = worker, sizer, report
        self._serving_budget, self._lean, self._threads = serving_budget, lean, threads
        self.owes_fine_tuning = False

    def lacks_valid_model(self) -> bool:
        saved = self._state.saved
        if saved.model is None:
            return True
        return saved.model.is_withdrawn or saved.model.info.version < saved.rollback_version

    def personalise(self, fetch: Fetch, *, may_train: bool) -> PersonalResult | None:
        state, sizer, images = self._state, self._sizer, self._dataset.images
        self._report(Phase.PERSONALISING, _DETAIL)
        while True:
            plan, rung = sizer.serving_plan(has_images=bool(images))
            if (served := fetch(rung)) is None:
                return None
            wants_tuning, tuned = self._wants_fine_tuning(), None
            self.owes_fine_tuning = wants_tuning and not may_train
            try:
                if wants_tuning and may_train:
                    tuned = self._fine_tuned(served, rung, fetch)
            except WorkerError as error:
                logger.warning("the personal model is not fine-tuned: %s", error)
            self._report(Phase.PERSONALISING, _DETAIL)
            kept = state.saved.model
            is_outdated = self.lacks_valid_model() or (images and kept and kept.lean != self._lean)
            request = PersonalRequest(
                self._spec,
                served,
                self._memory(),
                images,
                plan,
                current=None if is_outdated else state.read_model(),
                fine_tuned=tuned,
                lean=self._lean,
                has_trained=bool(state.saved.rounds_trained or state.saved.pending),
                features=FeatureStore(state.features),
            )
            try:
                result, peak_bytes = self._worker.run(jobs.personalise, request)
                break
            except OutOfMemoryError:
                if not sizer.can_personalise_smaller(rung):
                    raise
        with state.changing:
            result = self._keep(result, served.model, rung)
        sizer.after_personalising(rung, peak_bytes, plan, result.info, state.model_bytes())
        self._local.follow_personal_model(self._dataset.added_files)
        return replace(result, replacement=None)

    def _keep(self, result: PersonalResult, served: bytes, rung: int) -> PersonalResult:
        state = self._state
        model, shared = state.saved.model, state.saved.shared
        facts = {"fits": self._serving_budget, "made_from": self._dataset.stamp}
        if result.replacement:
            model = SavedModel(
                file=state.write_blob(result.replacement, MODEL_SUFFIX),
                info=result.info,
                fits={},
                lean=self._lean,
                accuracy=result.hold_out_accuracy,
                images=result.hold_out_images,
            )
        elif model:
            result = replace(result, hold_out_accuracy=model.accuracy)
        if shared is None or state.read_blob(shared.file) != served:
            shared = SharedModel(file=state.write_blob(served), rung=rung)
        model = model and model.model_copy(update=facts)
        if (model, shared) != (state.saved.model, state.saved.shared):
            state.commit(model=model, shared=shared)
        return result

    def _wants_fine_tuning(self) -> bool:
        if not (self._sizer.engine and (examples := self._dataset.examples)):
            return False
        return device_half(self._spec).steps_to_fine_tune(examples) > 0

    def _fine_tuned(self, served: Served, rung: int, fetch: Fetch) -> bytes | None:
        """No larger than this device can train. None where it cannot train at all."""
        examples, sizer = self._dataset.examples, self._sizer
        if not (examples and sizer.engine):
            return None
        try:
            trainable = sizer.training_rung(len(examples), math.inf)
        except BudgetError:
            return None
        if trainable > rung:
            served = fetch(rung := trainable) or served
        sizer.before_training(rung)
        # In this phase heat, the battery and a pause hold the worker still.
        self._report(Phase.TRAINING, "fine-tuning the personal model")
        tuned = self._worker.run(
            jobs.fine_tune,
            self._spec,
            rung,
            served,
            self._memory(),
            examples,
            self._threads,
            sizer.engine,
        )
        sizer.before_light_work()
        return tuned

    def _memory(self) -> bytes | None:
        return self._state.read_blob(self._state.saved.kept.memory)
