"""The peak memory of `fedfit simulate`, summed over its processes. It takes simulate's flags."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

began, peak = time.monotonic(), 0
with subprocess.Popen(
    [sys.executable, "-m", "fedfit", "simulate", "--fresh", *sys.argv[1:]]
) as run:
    while run.poll() is None:
        with suppress(psutil.Error):
            main = psutil.Process(run.pid)
            peak = max(peak, sum(one.memory_info().rss for one in (main, *main.children(True))))
        time.sleep(0.1)
print(f"Peak: {peak / 2**20:,.0f} MiB, in {time.monotonic() - began:.0f} s")
sys.exit(run.returncode)
