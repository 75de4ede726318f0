import numpy as np
import pytest

from edge_sdk.data.examples import LocalSamples
from edge_sdk.learning.compression import compress
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.methods import TrainingSettings
from fedfit_core.support.errors import InputError
from tests.support.fleet import Fleet
from tests.support.images import patterns
from tests.support.learning import spec_for

REPORT = UpdateReport(images=1, steps=1, loss=0, seconds=0)
CHANGE = np.random.default_rng(0).standard_normal((20, 500), np.float32)


def send(error_feedback=None, selection=None, most_bytes=10**9, **settings):
    update = wire.Payload(selection or {"g": 20}, {"w": CHANGE}, {"w": "weight"})
    sent = compress(update, REPORT, TrainingSettings(**settings), error_feedback, most_bytes)
    return wire.decode(sent.upload)[0].arrays["w"], sent


def test_without_compression_nothing_is_lost_or_kept():
    received, sent = send()
    assert (received == CHANGE).all() and sent.error_feedback is None


@pytest.mark.parametrize(("share", "most_error"), [(1, 0.02), (0.2, 0.1)])
def test_what_is_left_out_arrives_with_later_updates(share, most_error):
    total, error_feedback = 0, None
    for _ in range(40):
        received, (_, error_feedback) = send(error_feedback, upload_bits=2, upload_fraction=share)
        total += received
    assert (send(upload_bits=2, upload_fraction=share)[0] - CHANGE).std() > 0.25
    assert (total / 40 - CHANGE).std() < most_error


def test_a_share_sends_the_largest_changes_in_fewer_bytes():
    received, sent = send(upload_bits=3, upload_fraction=0.05)
    assert np.count_nonzero(received) == 500
    assert np.abs(CHANGE[received != 0]).min() > np.abs(CHANGE[received == 0]).max()
    assert len(sent.upload) < len(send(upload_bits=3)[1].upload) / 3


def test_a_remainder_counts_only_for_the_same_channels():
    first, (_, error_feedback) = send(upload_bits=2)
    assert (send(error_feedback, {"g": list(range(20))}, upload_bits=2)[0] != first).any()
    assert (send(error_feedback, {"g": list(range(1, 21))}, upload_bits=2)[0] == first).all()


def test_an_update_a_little_over_its_budget_is_rounded_further():
    most = int(0.9 * len(send(upload_bits=3)[1].upload))
    assert 0.9 * most < len(send(upload_bits=3, most_bytes=most)[1].upload) <= most


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"upload_bits": 16}, "upload_bits: give 1 to 8 bits, or 32"),
        ({"download_bits": 0}, "download_bits: give 1 to 8 bits, or 32"),
        ({"upload_bits": 32, "upload_fraction": 0.1}, "upload_fraction needs upload_bits"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        spec_for(settings=settings)


def test_the_default_method_moves_a_fraction_of_the_bytes_and_keeps_its_remainder(tmp_path):
    devices, exact = (
        {"a": (1, LocalSamples(patterns(40), patterns(8, 1)))},
        {"upload_bits": 32, "download_bits": 32},
    )
    sizes = []
    for name, settings in (("usual", {}), ("exact", exact)):
        fleet = Fleet(tmp_path / name, devices, settings={"min_steps": 2} | settings)
        fleet.run(rounds=2)
        sizes.append(sum(one.upload_bytes + one.download_bytes for one in fleet.reports))
        kept = list((tmp_path / name / "a" / "blobs").glob("*.safetensors"))
        assert len(kept) == 1 + (name == "usual")  # The last download is there too.
    assert sizes[1] > 7 * sizes[0]
