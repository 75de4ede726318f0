"""`fedfit bench`: wall-clock figures of the device that it runs on."""

PASSES = 3
"""Everything is timed in turns, so that a slow spell falls on all sizes alike."""
