"""From flags, variables and files to the models that they fill."""

import argparse
from pathlib import Path

import pytest
from pydantic import Field

from edge_sdk import Budget
from fedfit.cli import build_parser, main
from fedfit.commands._command import Command
from fedfit.commands._federation_file import ModelOptions, read_federation_file
from fedfit.commands.create import Create
from fedfit.settings import listed
from fedfit_core.options import FederationOptions
from tests.support.server import fedfit


def parsed(line):
    flags = vars(build_parser(words := line.split()).parse_args(words))
    command, parser = flags.pop("_chosen")
    return command.from_flags(flags, parser)


def test_a_field_is_all_that_a_flag_needs():
    class Later(Command):
        teacher: bool = Field(True, description="Ask a teacher")
        tls: bool | None = Field(None, description="Serve HTTPS")
        frame_sizes: tuple[int, ...] = Field((), description="To try")

    Later.add_flags(parser := argparse.ArgumentParser())
    flags = vars(parser.parse_args(["--no-teacher", "--tls", "--frame-sizes", "8,16"]))
    assert dict(Later.from_flags(flags, parser)) == {
        "teacher": False,
        "tls": True,
        "frame_sizes": (8, 16),
    }
    assert "Turn this off: Ask a teacher" in parser.format_help()


def test_each_option_of_a_federation_is_a_described_flag_and_a_key():
    keys = {*FederationOptions.model_fields, *ModelOptions.model_fields} - {"name", "settings"}
    Create.add_flags(parser := argparse.ArgumentParser())
    meanings = {action.dest: action.help for action in parser._actions}
    assert [key for key in keys if not meanings[key][:1].isalpha()] == []
    switches = {action.dest for action in parser._actions if action.nargs == 0}
    Path("f.toml").write_text("\n".join(f"{k} = {'true' if k in switches else 1}" for k in keys))
    assert read_federation_file(Path("f.toml")).keys() == keys


def test_only_what_was_typed_is_passed_on_and_the_last_flag_wins():
    line = "create pets --classes a,b --sizes 1 --sizes 1,1/4 --no-pretrained --image-size 8x16"
    assert parsed(f"{line} --resize PAD").given(FederationOptions, ModelOptions) == {
        "name": "pets",
        "classes": ("a", "b"),
        "sizes": (1, 0.25),
        "pretrained": False,
        "image_size": (8, 16),
        "resize": "pad",
    }


def test_some_flags_add_up():
    assert parsed("classes pets --add a,b --add c").add == ["a", "b", "c"]
    assert parsed("create --set a=[1,2] --set b=3").assignments == ["a=[1,2]", "b=3"]
    assert parsed("predict m.onnx a,b.png null").images == ["a,b.png", "null"]


def test_the_flags_of_join_reach_the_device(monkeypatch):
    monkeypatch.setattr("edge_sdk.device.Device", lambda url, **options: options)
    monkeypatch.setenv("FEDFIT_JOIN_TOKEN", "secret")
    flags = "--max-macs-fraction 1/4 --max-memory-mb 300 --threads 2 --no-int8 --no-host-name"
    assert parsed(f"join here {flags} --state own --max-celsius 60").open_device() == {
        "token": "secret",
        "budget": Budget(macs_fraction=0.25, memory_mb=300, threads=2, int8=False),
        "share_host_name": False,
        "state_dir": Path("own"),
        "max_celsius": 60,
    }


def test_a_flag_wins_over_its_variable_and_other_variables_are_ignored(monkeypatch):
    values = {"PORT": "1", "DB": "own.db", "LOG_LEVEL": "DEBUG", "HOST": "", "REPLACE": "1"}
    for name, value in values.items():
        monkeypatch.setenv(f"FEDFIT_{name}", value)
    monkeypatch.setenv("JSON", "1")
    serve, restore = parsed("serve --port 2"), parsed("restore saved.db")
    assert (serve.port, serve.db, serve.log_level, serve.host) == (
        2,
        "own.db",
        "debug",
        "127.0.0.1",
    )
    assert (restore.db, restore.replace, restore.as_json) == ("own.db", False, False)


@pytest.mark.parametrize(
    ("line", "env", "message"),
    [
        ("create one --rounds 0", {}, "--rounds: Input should be greater than or equal to 1"),
        ("create one --seconds inf", {}, "--seconds: Input should be a finite number"),
        ("create one --sizes 1,half", {}, "--sizes: write a share like 0.25 or 1/4"),
        ("create one --round 3", {}, "unrecognized arguments: --round"),
        ("join here --max-macs-fraction 25", {}, "--max-macs-fraction: Input should be less"),
        ("join here --max-memory-mb 0", {}, "--max-memory-mb: Input should be greater than 0"),
        ("extend one many", {}, "ROUNDS: Input should be a valid integer"),
        ("download one", {}, "required: --out"),
        ("devices one --show 1 --erase 1", {}, "give one of --show, --revoke, --erase"),
        ("validation one", {}, "give one of --data, --remove"),
        ("token create owner", {}, "ROLE: Input should be 'admin', 'read' or 'join'"),
        ("serve", {"FEDFIT_PORT": "http"}, "FEDFIT_PORT: Input should be a valid integer"),
    ],
)
def test_a_mistake_in_a_flag_is_named_and_gives_status_2(line, env, message):
    result = fedfit(*line.split(), env=env, check=False)
    assert message in result.stderr.splitlines()[-1] and result.returncode == 2


def test_no_command_gives_the_help(capsys):
    assert main([]) == 0 and "New here?" in capsys.readouterr().out
    assert main(["--version"]) == 0 and capsys.readouterr().out.startswith("fedfit 0.")


@pytest.mark.parametrize("text", ["a b,c", '["a b", "c"]', "['a b','c',]", " [a b, c] "])
def test_a_list_may_be_typed_as_in_code(text):
    assert listed(text) == ["a b", "c"]
