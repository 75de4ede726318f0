import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
USUAL_URL = "http://127.0.0.1:8470"


def run(command):
    done = subprocess.run(command, shell=isinstance(command, str), capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout
