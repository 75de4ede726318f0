"""Scripts read what commands print, so no key of a `--json` output may go."""

import pytest

from tests.release.outputs import PINNED, output_keys
from tests.release.surface import flags


@pytest.mark.slow
def test_json_outputs_only_grow_and_only_on_purpose():
    pinned, present = set(PINNED.read_text().splitlines()), output_keys()
    assert pinned - present == set()
    # A battery's readings are there only on a machine that has one.
    new = {key for key in present - pinned if ".battery." not in key}
    assert new == set(), "pin these with: python -m tests.release.outputs"


def test_every_command_with_json_is_pinned():
    with_json = {line for line in flags() if line.endswith(" --json")}
    pinned = {line.partition(":")[0] for line in PINNED.read_text().splitlines()}
    assert {f"command fedfit {command} --json" for command in pinned} == with_json
