"""What users install: a wheel built from this checkout, run from outside it."""

import subprocess
import sys
from pathlib import Path

from tests.support.server import RunningCoordinator

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "edge_sdk": ROOT,
    "fedfit": ROOT,
    "fedfit_core": ROOT,
    "fedfit_coordinator": ROOT / "coordinator",
    "fedfit_export": ROOT / "export",
}


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_holds_every_file_and_nothing_else_and_serves(tmp_path, monkeypatch):
    site = tmp_path / "site"
    install = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, ROOT], check=True)
    (information,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {*PACKAGES, information.name, "bin"}
    assert "Apache License" in (information / "licenses/LICENSE").read_text()
    for package, source in PACKAGES.items():
        assert Path("py.typed") in files_in(site / package) == files_in(source / package)

    monkeypatch.setenv("PYTHONPATH", str(site))
    script = "import fedfit.demo.dataset as one; print(one.__file__, len(one.bundled_images()))"
    place, images = subprocess.check_output([sys.executable, "-c", script], text=True).rsplit(
        " ", 1
    )
    assert Path(place).is_relative_to(site) and int(images) > 1000
    with RunningCoordinator(tmp_path) as server:
        assert server.create()["version"] == 0
        assert "main.js" in server.request("GET", "/").text
