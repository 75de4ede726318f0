"""Run a fedfit command that ends when the demo does, even if the demo is killed."""

import os
import signal
import sys
import threading

from fedfit.cli import main


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group. The demo alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.exit(main())
