"""Settings of `local`, the baseline in which every device trains alone."""

from fedfit_core.methods import Method, TrainingSettings

METHOD = Method(TrainingSettings, shares_model=False, needs_torch=False)
