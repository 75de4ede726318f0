"""Jobs that misbehave, for a real worker."""

import os
import sys
import time


def describe(link):
    os.write(1, b"a library prints\n")
    link.progress("halfway")
    return os.getpid(), os.nice(0), "torch" in sys.modules


def die_of(link, signal):
    os.kill(os.getpid(), signal)


def fail_with(link, error):
    raise error


def allocate_too_much(link):
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def count_in(link, path, steps):
    for step in range(steps):
        link.checkpoint()
        with path.open("a") as file:
            file.write(f"{step}\n")
        time.sleep(0.01)
