"""Scripts read what commands print, so no key of a `--json` output may go."""

from tests.release.outputs import LONG_COMMANDS, PINNED, assert_pinned, output_keys
from tests.release.surface import flags


def test_json_outputs_only_grow_and_only_on_purpose():
    commands = {line.partition(":")[0] for line in PINNED.read_text().splitlines()}
    assert_pinned(output_keys(with_long_commands=False), commands - {*LONG_COMMANDS})


def test_every_command_with_json_is_pinned():
    with_json = {line for line in flags() if line.endswith(" --json")}
    pinned = {line.partition(":")[0] for line in PINNED.read_text().splitlines()}
    assert {f"command fedfit {command} --json" for command in pinned} == with_json
