"""The most memory that this process has held."""

import sys
from pathlib import Path


def peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # getrusage would report the parent's peak, which survives exec.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    elif sys.platform == "win32":  # noqa: RET505
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
