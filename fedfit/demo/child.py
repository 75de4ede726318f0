"""Run a fedfit command that ends when the demo does, even if the demo is killed."""

import os
import signal
import sys
import threading
from typing import IO

from fedfit.cli import main
from fedfit_core.support.process import take_standard_input


def _end_with_parent(pipe: IO[bytes]) -> None:
    os.read(pipe.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group. The demo alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(take_standard_input(),), daemon=True).start()
    sys.exit(main())
