"""The README's commands and its snippet, run as they stand but for the port and the weights."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from PIL import Image

from edge_sdk import Predictor
from tests.support.images import patterns
from tests.support.server import eventually
from tests.support.weights import stand_in_for_the_preset

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
USUAL_URL = "http://127.0.0.1:8470"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def commands(program):
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    return [line.partition("  #")[0].strip() for line in lines if line.startswith(f"{program} ")]


def run(command):
    done = subprocess.run(command, shell=isinstance(command, str), capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


@pytest.fixture
def photos():
    examples = patterns(18)
    for number, (pixels, label) in enumerate(zip(examples.pixels(), examples.labels, strict=True)):
        if label < 2:
            folder = Path("photos" if number < 12 else "other-photos", ("cat", "dog")[label])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.jpg")
    Path("cat.jpg").write_bytes(next(Path("photos/cat").iterdir()).read_bytes())


@pytest.fixture
def url(monkeypatch):
    """Of the README's own `fedfit serve`, which also makes the admin token."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("FEDFIT_PORT", "0")
    log = Path("serve.log")
    with log.open("w") as file, subprocess.Popen(commands("fedfit")[0].split(), stderr=file) as it:
        try:
            found = eventually(lambda: re.search(r" at (http://\S+)\s", log.read_text()))
            monkeypatch.setenv("FEDFIT_URL", found[1])
            yield found[1]
        finally:
            it.terminate()


def test_the_walk_through_and_the_snippet_work(url, photos):
    stand_in_for_the_preset()
    outputs, tokens = {}, []
    for command in commands("fedfit")[1:]:
        typed = command.replace(USUAL_URL, url).replace("JOIN_TOKEN", "".join(tokens[:1]))
        outputs.setdefault(command.split()[1], output := run(typed))
        tokens += re.findall(r"--token (\S+)", output)[:1]
    assert "in 4 sizes, for 2 classes: cat, dog" in outputs["create"]
    assert "hold-out accuracy" in outputs["join"] and "head" in outputs["status"]
    assert "(all)" in outputs["evaluate"] and re.match(r"cat.jpg: (cat|dog) ", outputs["predict"])

    (snippet,) = blocks("python")
    answer = run([sys.executable, "-c", f"url, join_token = {url!r}, {tokens[0]!r}\n{snippet}"])
    assert answer.strip() in ("cat", "dog") and Predictor("model.onnx").info.trained
    assert re.search(r"rounds +2\b", run("fedfit status pets"))


def test_make_has_the_targets():
    planned = "".join(run(f"{command} --dry-run -C '{ROOT}'") for command in commands("make"))
    assert "fedfit demo" in planned and "pytest" in planned


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "examples/README.md"], ids=lambda p: p.stem
)
def test_links_lead_somewhere(page):
    text = page.read_text()
    assert text.startswith("# ")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
