"""Variables that libraries read as they load. pyproject.toml has pytest import this first."""

import os
from pathlib import Path

# Tests run side by side, and idle threads would spin between the products of tiny tensors.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Each test has a home of its own, in which matplotlib would list the fonts again.
os.environ["MPLCONFIGDIR"] = str(Path(__file__).parents[2] / ".pytest_cache/matplotlib")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No test may reach the model hub, or find what this machine has had from it.
os.environ["HF_HUB_OFFLINE"], os.environ["HF_HUB_CACHE"] = "1", "no-hub-cache"
