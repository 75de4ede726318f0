"""Profiles and the training guard, on sysfs trees built here."""

import os

import psutil
import pytest

from edge_sdk import resources
from edge_sdk.resources import TrainingConditions, read_profile

MB = 2**20
CGROUP = "sys/fs/cgroup"
ZONE = "sys/class/thermal/thermal_zone0"
SUPPLY = "sys/class/power_supply"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A host with eight cores, and the files that the test writes."""
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return write


def limits(root):
    profile = read_profile(root=root)
    return profile.cores, profile.cores_bound_by, profile.memory_bytes, profile.memory_bound_by


def test_with_no_kernel_files_the_host_binds_and_no_sensor_is_missed(tree):
    profile = read_profile(root=tree({"sys/empty": ""}))
    assert limits(tree({})) == (8, "host", psutil.virtual_memory().total, "host")
    assert {profile.battery, profile.temperature_celsius, profile.throttling, profile.board} == {
        None
    }
    assert profile.free_disk_bytes > 0


def test_cgroup_v2_binds_through_an_ancestor_and_page_cache_counts_as_free(tree):
    root = tree(
        {
            "proc/self/cgroup": "0::/pod/app",
            f"{CGROUP}/pod/app/memory.max": "max",
            f"{CGROUP}/pod/app/cpu.max": "max 100000",
            f"{CGROUP}/pod/memory.max": 600 * MB,
            f"{CGROUP}/pod/memory.high": 512 * MB,
            f"{CGROUP}/pod/memory.current": 400 * MB,
            f"{CGROUP}/pod/memory.stat": f"anon 1\ninactive_file {300 * MB}",
            f"{CGROUP}/pod/cpu.max": "250000 100000",
        }
    )
    assert limits(root) == (2, "cgroup v2", 512 * MB, "cgroup v2")
    assert read_profile(root=root).available_memory_bytes == 412 * MB


def test_a_hybrid_host_has_its_limits_in_v1(tree):
    root = tree(
        {
            "proc/self/cgroup": "4:memory:/jobs/a:b\n2:cpu,cpuacct:/jobs\n0::/",
            f"{CGROUP}/memory/memory.limit_in_bytes": 9223372036854771712,
            f"{CGROUP}/memory/jobs/a:b/memory.limit_in_bytes": 256 * MB,
            f"{CGROUP}/cpu,cpuacct/cpu.cfs_quota_us": -1,
            f"{CGROUP}/cpu,cpuacct/cpu.cfs_period_us": 100000,
            f"{CGROUP}/cpu,cpuacct/jobs/cpu.cfs_quota_us": 50000,
            f"{CGROUP}/cpu,cpuacct/jobs/cpu.cfs_period_us": 100000,
        }
    )
    assert limits(root) == (1, "cgroup v1", 256 * MB, "cgroup v1")


def test_a_container_sees_its_own_v1_cgroup_as_the_root(tree):
    files = {
        "proc/self/cgroup": "4:memory:/docker/1f",
        f"{CGROUP}/memory/memory.limit_in_bytes": MB,
    }
    assert limits(tree(files))[2:] == (MB, "cgroup v1")


def test_affinity_binds_below_a_looser_quota_and_a_limit_above_the_host_does_not(tree, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 6})
    files = {
        "proc/self/cgroup": "0::/",
        f"{CGROUP}/cpu.max": "400000 100000",
        f"{CGROUP}/memory.max": 2**50,
    }
    assert limits(tree(files)) == (3, "affinity", psutil.virtual_memory().total, "host")


def test_a_raspberry_pi_is_recognised(tree):
    root = tree(
        {
            "sys/firmware/devicetree/base/model": "Raspberry Pi 4 Model B Rev 1.4\0",
            "proc/cpuinfo": "Features\t: fp asimd evtstrm crc32 cpuid\nHardware\t: BCM2835",
            f"{ZONE}/type": "cpu-thermal",
            f"{ZONE}/temp": 81250,
            "sys/class/hwmon/hwmon1/name": "nvme",
            "sys/class/hwmon/hwmon1/temp1_input": 95000,
            # Bits 16 and 18 are history; only bits 1 and 2 are now.
            "sys/devices/platform/soc/soc:firmware/get_throttled": "50006",
        }
    )
    profile = read_profile(root=root)
    assert (profile.board, profile.cpu_features) == ("Raspberry Pi 4 Model B Rev 1.4", ("asimd",))
    assert (profile.temperature_celsius, profile.throttling) == (
        81.25,
        ("frequency capped", "throttled"),
    )


def test_throttling_comes_from_vcgencmd_or_else_from_the_voltage_monitor(tree):
    monitor = "sys/class/hwmon/hwmon0"
    root = tree({f"{monitor}/name": "rpi_volt", f"{monitor}/in0_lcrit_alarm": 1})
    tree({"bin/vcgencmd": "#!/bin/sh\necho throttled=0x50000"})
    (root / "bin/vcgencmd").chmod(0o755)
    assert resources.read_throttling(root) == ()
    tree({"bin/vcgencmd": "#!/bin/sh\necho VCHI initialization failed"})
    assert resources.read_throttling(root) == ("undervoltage",)


def test_garbled_files_count_as_missing(tree):
    names = (f"{CGROUP}/memory.max", f"{CGROUP}/cpu.max", f"{ZONE}/temp")
    root = tree(
        {"proc/self/cgroup": "junk\n0::/", f"{ZONE}/type": "cpu"} | dict.fromkeys(names, "? 0")
    )
    assert limits(root)[1::2] == ("host", "host")
    assert read_profile(root=root).temperature_celsius is None


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_get_their_battery_from_psutil(tree, monkeypatch, platform):
    monkeypatch.setattr(resources.sys, "platform", platform)
    reading = type("Reading", (), {"percent": 40, "power_plugged": None})
    monkeypatch.setattr(psutil, "sensors_battery", lambda: reading)
    assert resources.read_battery(tree({})).model_dump() == {"percent": 40, "plugged_in": None}
    monkeypatch.delattr(psutil, "sensors_battery")
    assert resources.read_battery(tree({})) is None


def test_a_hot_device_waits_until_it_has_cooled_well(tree):
    guard = TrainingConditions(
        78, None, None, tree({f"{ZONE}/type": "cpu-thermal"}), interval_seconds=0
    )
    waits = []
    for celsius in (76, 79, 76, 72, 76):
        tree({f"{ZONE}/temp": celsius * 1000})
        waits.append(guard.obstacle() is not None)
    assert waits == [False, True, True, False, False]


def test_a_low_battery_stops_training_only_while_unplugged(tree):
    mouse = {"type": "Battery", "scope": "Device", "capacity": 100, "status": "Full"}
    tree({f"{SUPPLY}/mouse/{name}": value for name, value in mouse.items()})
    root = tree({f"{SUPPLY}/BAT0/type": "Battery", f"{SUPPLY}/BAT0/capacity": 20})
    guard = TrainingConditions(None, 30, None, root, interval_seconds=0)
    tree({f"{SUPPLY}/BAT0/status": "Discharging"})
    assert guard.obstacle() == "the battery is below 30% and not charging"
    tree({f"{SUPPLY}/BAT0/status": "Charging"})
    assert guard.obstacle() is None


def test_a_failing_callback_counts_as_a_no(tree):
    assert "may_train" in TrainingConditions(None, None, lambda: 1 / 0, tree({})).obstacle()


def test_only_a_board_waits_at_a_pis_temperature_by_default(tree):
    root = tree({f"{ZONE}/type": "x86_pkg_temp", f"{ZONE}/temp": 85_000})
    assert TrainingConditions("auto", None, None, root).obstacle() is None
    tree({"sys/firmware/devicetree/base/model": "Raspberry Pi 5"})
    assert "hot" in TrainingConditions("auto", None, None, root).obstacle()


def test_the_deprecated_throttling_file_is_left_alone_where_there_is_a_monitor(tree):
    tree({"sys/class/hwmon/hwmon0/name": "rpi_volt", "sys/class/hwmon/hwmon0/in0_lcrit_alarm": 0})
    root = tree({"sys/devices/platform/soc/soc:firmware/get_throttled": "4"})
    assert resources.read_throttling(root) == ()
