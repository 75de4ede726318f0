"""The first promise: a program that follows a release's user docs keeps working."""

import pytest

from tests.release import outputs, surface
from tests.release.pins import missing, read_pins


def test_no_documented_name_argument_flag_or_route_has_gone():
    assert missing(read_pins(surface.PINNED), surface.surface()) == {}


def test_no_key_of_a_json_output_has_gone():
    pins = read_pins(outputs.PINNED)
    quick = {name: keys for name, keys in pins.items() if name not in outputs.LONG_COMMANDS}
    assert missing(quick, outputs.output_keys(with_long_commands=False)) == {}


def test_a_lost_name_and_a_lost_subject_are_both_noticed():
    pins = {"kept": {"a"}, "shrunk": {"a", "b"}, "gone": set()}
    present = {"kept": {"a", "new"}, "shrunk": {"a"}, "added": set()}
    assert missing(pins, present) == {"shrunk": {"b"}, "gone": set()}


@pytest.mark.release
def test_all_that_a_release_documents_is_pinned():
    present, advice = surface.surface(), "pin these with: python -m tests.release."
    assert missing(present, read_pins(surface.PINNED)) == {}, advice + "surface"
    pins = read_pins(outputs.PINNED)
    assert missing(outputs.output_keys(with_long_commands=True), pins) == {}, advice + "outputs"
    with_json = {command for command, flags in present.items() if "--json" in flags}
    assert with_json == {f"fedfit {command}" for command in pins}
