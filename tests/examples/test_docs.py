"""The manual builds without a broken link, and its reference says what the code does."""

import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_site_builds_with_search_and_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "secure aggregation" in (tmp_path / "search/search_index.json").read_text()


def test_the_reference_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]():
        assert path.read_text(encoding="utf-8") == text, "run: make docs"
