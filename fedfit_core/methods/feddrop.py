"""Settings of `feddrop`, the baseline that gives each device random channels each round."""

from fedfit_core.methods import Method, TrainingSettings

METHOD = Method(TrainingSettings, allows_stale_updates=True, keeps_rungs=False, needs_torch=False)
