"""Settings of `fedavg`, the baseline with one size for all."""

from fedfit_core.methods import Method, TrainingSettings

METHOD = Method(TrainingSettings, allows_stale_updates=True, needs_torch=False)
