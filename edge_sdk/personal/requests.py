"""What the app asks the worker to personalise, and what it gets back."""

from dataclasses import dataclass

from edge_sdk.data.examples import LocalImages
from edge_sdk.sizing.costs import ServingPlan
from fedfit_core.federation import FederationSpec
from fedfit_core.protocol import ModelFacts
from fedfit_export import ModelInfo


@dataclass(frozen=True)
class PersonalRequest:
    spec: FederationSpec
    served: bytes
    memory: bytes | None
    images: LocalImages | None
    plan: ServingPlan
    current: bytes | None
    """The ONNX file in use."""
    fine_tuned: bytes | None = None
    """A model to use in place of the method's own."""


@dataclass(frozen=True)
class PersonalResult:
    replacement: bytes | None
    """None if the current model stays."""
    info: ModelInfo
    served: ModelFacts
    hold_out_images: int = 0
    """Those with labels. With too few of them, there are no accuracies."""
    hold_out_accuracy: float | None = None
    """Of the model now in use."""
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    """Of the served version, before and after personalising."""
