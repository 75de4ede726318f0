"""Time rivals in turns, so that a slow spell of the machine falls on all of them."""

import statistics
import time


def interleaved(runs, turns, repeats=1):
    """The median seconds of one call of each, after a call to warm up."""
    seconds = {name: [] for name in runs}
    for run in runs.values():
        run()
    for _ in range(turns):
        for name, run in runs.items():
            began = time.perf_counter()
            for _ in range(repeats):
                run()
            seconds[name].append((time.perf_counter() - began) / repeats)
    return {name: statistics.median(values) for name, values in seconds.items()}
