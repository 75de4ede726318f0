"""Make a virtual environment with fedfit, its development tools and the CPU build of torch.

This file must parse on any Python, so that an old one gets a message and not a SyntaxError.
"""

import os
import platform
import struct
import subprocess
import sys

TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def python_problem(version, pointer_bytes):
    if tuple(version[:2]) < (3, 11):
        found = ".".join(map(str, version[:2]))
        return (
            "fedfit needs Python 3.11 or later, and this is " + found + ". "
            "Install a newer one and name it, as in: make demo PYTHON=python3.11"
        )
    # A 32-bit Raspberry Pi OS runs a 64-bit kernel, so the machine's name does not tell.
    if pointer_bytes < 8:
        return (
            "fedfit needs a 64-bit Python, as torch and ONNX Runtime have no 32-bit builds. "
            "On a Raspberry Pi, install the 64-bit OS."
        )
    return None


def torch_attempts(system):
    """pip's arguments, in the order to try them. PyPI's Linux wheel brings gigabytes of CUDA."""
    if system != "Linux":
        return [[TORCH]]
    return [[TORCH + "+cpu"], [TORCH + "+cpu", "--index-url", CPU_INDEX]]


def main(folder):
    problem = python_problem(sys.version_info, struct.calcsize("P"))
    if problem:
        sys.exit(problem)
    print("Setting up " + folder + ". The first time takes a few minutes.")
    sys.stdout.flush()
    if subprocess.call([sys.executable, "-m", "venv", folder]):
        sys.exit("Could not make the environment. On Debian: sudo apt install python3-venv")
    python = os.path.join(folder, "Scripts" if os.name == "nt" else "bin", "python")

    def install(arguments):
        """pip's output if it failed, and otherwise None."""
        command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        try:
            subprocess.check_output(command + arguments, stderr=subprocess.STDOUT)
        except subprocess.CalledProcessError as error:
            return error.output.decode(errors="replace") or "pip failed"
        return None

    for attempt in torch_attempts(platform.system()):
        failure = install(attempt)
        if not failure:
            break
    failure = failure or install(["--editable", ".[all]", "--requirement", "requirements-dev.txt"])
    if failure:
        sys.exit(failure + "\nThe installation failed; pip's reasons are above.")


if __name__ == "__main__":
    main(sys.argv[1])
