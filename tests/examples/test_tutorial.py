"""The tutorial, run as typed but for the install, the port and the pre-trained weights."""

import re
import shutil
from pathlib import Path

from tests.examples.test_readme import ROOT, USUAL_URL, run, url  # noqa: F401
from tests.support.weights import stand_in_for_the_preset

BLOCKS = re.findall(
    r'```(\w+)(?: title="(.*?)")?\n(.*?)```', (ROOT / "docs/tutorial.md").read_text(), re.DOTALL
)


def outputs(address, monkeypatch):
    """For each output that the tutorial shows, that one and the real one."""
    shutil.copytree(ROOT / "examples/flowers", ".", dirs_exist_ok=True)
    last = ""
    for language, file, written in BLOCKS[1:]:
        text = written.replace(USUAL_URL, address)
        if file:
            Path(file).write_text(text)
        elif language == "text":
            yield written, last.replace(address, USUAL_URL)
        elif text.startswith("export FEDFIT_JOIN_TOKEN"):
            monkeypatch.setenv("FEDFIT_JOIN_TOKEN", re.search(r"--token (\S+)", last)[1])
        elif text != "fedfit serve\n":
            last = run(f"set -e; exec 2>&1\n{text}")


def form(output):
    """Each line's first word. Stand-in weights give other figures and other answers."""
    lines = (line for line in output.splitlines() if not line.startswith("warning"))
    return [
        re.sub(r"\d|^(daisy|roses|sunflowers|tulips)$", "", w[0])
        for w in map(str.split, lines)
        if w
    ]


def test_every_step_prints_what_the_tutorial_shows(url, monkeypatch):  # noqa: F811
    stand_in_for_the_preset()
    pairs = list(outputs(url, monkeypatch))
    assert [form(real) for _, real in pairs] == [form(shown) for shown, _ in pairs]
    assert "after: daisy" in pairs[5][1] and len(pairs) == 8
