"""Who a device is: its name, its default folder, and that revoking keeps it out."""

import os
import platform
import re
from pathlib import Path

import pytest

from edge_sdk import Device, InputError, RefusedError
from edge_sdk.agent.names import made_up_name
from fedfit import Admin
from tests.support.server import ADMIN_TOKEN, RunningCoordinator, fedfit


@pytest.fixture
def admin(server):
    return Admin(server.url, token=ADMIN_TOKEN)


def run(url, token=None, place=".", *, rejoins=False, **options):
    before = Path.cwd()
    Path(place).mkdir(parents=True, exist_ok=True)
    os.chdir(place)
    try:
        with Device(url, token=token, **options) as device:
            rejoins and device.rejoin()
            device.train(rounds=0)
            return device
    finally:
        os.chdir(before)


def test_its_name_is_made_up_unless_the_app_gives_one(server, admin, monkeypatch):
    monkeypatch.setattr("edge_sdk.agent.enrolment.made_up_name", made_up_name)
    assert len({made_up_name(str(key)) for key in range(100)}) > 90
    created = server.create()

    def name(**options):
        own = run(server.url, created["join_token"], **options).name
        assert [one.name for one in admin.devices(created["name"])] == [own]
        return own

    made_up = name()
    assert re.fullmatch("[a-z]+-[a-z]+", made_up) and name() == made_up
    assert name(share_host_name=True) == platform.node() and name() == made_up
    assert name(name="porch") == "porch" == name()


def test_it_is_one_device_from_any_folder_with_any_token_and_another_in_another_federation(
    server, admin
):
    one, other = server.create(), server.create()
    later = admin.create_token("join", federation=one["name"]).token
    by_name = server.url.replace("127.0.0.1", "localhost")
    ways = [(server.url, one["join_token"], "a"), (server.url, None, "b"), (by_name, later, "c")]
    (folder,) = {run(*way).state_dir for way in ways}
    assert run(by_name, other["join_token"]).state_dir != folder
    assert [len(admin.devices(each["name"])) for each in (one, other)] == [1, 1]
    with pytest.raises(InputError, match=r"a join token is needed for 127\.0\.0\.1:1"):
        run("127.0.0.1:1", place="elsewhere")
    with pytest.raises(InputError, match=f"several devices.*{re.escape(str(folder))}"):
        run(by_name)


def test_a_folder_of_an_earlier_release_is_found_and_then_from_elsewhere_too(server, admin):
    token = (created := server.create())["join_token"]
    old = run(server.url, token, "app", state_dir="fedfit-state").state_dir
    assert run(server.url, token, "app").state_dir == old == run(server.url, token, "b").state_dir
    assert len(admin.devices(created["name"])) == 1


def test_a_token_cannot_lead_the_folder_elsewhere():
    with Device("http://127.0.0.1:1", token="join_x:../../away:y") as device:
        assert device.state_dir.resolve().parent.name == "devices"


@pytest.mark.parametrize("flag", ["--revoke", "--erase"])
def test_a_device_that_is_shut_out_stays_out_with_any_token_it_had_and_through_a_restore(flag):
    with RunningCoordinator(Path.cwd()) as server:
        admin, created = Admin(server.url, token=ADMIN_TOKEN), server.create(name="f")
        second, spare = (admin.create_token("join", federation="f").token for _ in range(2))
        had = (created["join_token"], second)
        for token in had:
            run(server.url, token, state_dir="bad")
        run(server.url, second, state_dir="good")
        fedfit("backup", "backup.db", "--db", server.database)
        said = fedfit("devices", "f", flag, 1, "--yes", env=server.env).stderr
        assert "fedfit token create join --federation f" in said
        for _ in range(2):
            with pytest.raises(RefusedError, match=r"revoked|erased"):
                run(server.url, state_dir="bad")
            for token in had:
                with pytest.raises(RefusedError, match="revoked"):
                    run(server.url, token, state_dir="bad", rejoins=True)
            run(server.url, second, state_dir="good")
            fedfit("restore", "backup.db", "--db", server.database, "--replace")
        run(server.url, spare, state_dir="bad", rejoins=True)
