import pytest

from fedfit_coordinator.api.limits import BURST, REQUESTS_A_SECOND, Rates
from fedfit_coordinator.store.paging import Window
from fedfit_core.messages.protocol import NewRun
from fedfit_core.options import NewToken
from fedfit_core.support.errors import RefusedError
from tests.support.harness import ADMIN
from tests.support.protocol import enrolment_request

DAY = 86_400


def test_a_join_token_expires_and_its_devices_stay(run):
    run.create(0)
    run.now += 29 * DAY
    token = run.enrol().device_token
    run.now += DAY
    with pytest.raises(RefusedError, match="join token has expired"):
        run.enrol()
    assert run.task(run.coordinator.registry.device_for(token))
    assert run.enrol(
        run.coordinator.access.create_token(ADMIN, NewToken(role="join", federation="f")).token
    )


def test_a_join_token_admits_only_so_many_devices_and_a_retry_is_not_another(run):
    run.create(1, join_token_uses=2)
    request = enrolment_request()
    run.enrol(request=request), run.enrol(request=request)
    with pytest.raises(RefusedError, match="used up: it admits 2"):
        run.enrol()
    assert [
        (token.uses, token.max_uses) for token in run.coordinator.listings.tokens(Window()).items
    ] == [(2, 2)]


def test_a_revoked_device_loses_its_lease_and_cannot_enrol_again(run):
    (other,) = run.create(1)
    request, access, registry = (
        enrolment_request(),
        run.coordinator.access,
        run.coordinator.registry,
    )
    token = run.enrol(request=request).device_token
    run.task(device := registry.device_for(token))
    assert run.train(other) == 0
    assert access.revoke_device(ADMIN, "f", device.id).revoked_at == run.now and run.sweep() == 1
    run.join_token = run.coordinator.access.create_token(
        ADMIN, NewToken(role="join", federation="f")
    ).token
    for attempt in (lambda: registry.device_for(token), lambda: run.enrol(request=request)):
        with pytest.raises(RefusedError, match="revoked this device"):
            attempt()


def start(run, token, number, key, previous):
    registry = run.coordinator.registry
    request = NewRun(number=number, key=key * 32, previous=previous and previous * 32)
    return registry.start_run(registry.device_for(token), request).enrolment


def test_of_two_copies_the_second_to_start_becomes_a_new_device(run):
    run.create(0)
    token, registry = run.enrol().device_token, run.coordinator.registry
    assert [
        start(run, token, *step) for step in ((1, "a", None), (2, "b", "a"), (2, "b", "a"))
    ] == [None] * 3
    start(run, token, 2, "c", "a")
    copy = start(run, token, 2, "c", "a").device_token
    assert run.status().devices == 2
    assert (
        registry.device_for(f"{copy}.{'c' * 32}").id
        != registry.device_for(f"{token}.{'b' * 32}").id
    )
    with pytest.raises(RefusedError, match="a copy of this device's state has started"):
        registry.device_for(f"{token}.{'a' * 32}")


def test_a_copy_needs_its_join_token_to_allow_one_more(run):
    run.create(0, join_token_uses=1)
    token = run.enrol().device_token
    start(run, token, 1, "a", None)
    with pytest.raises(RefusedError, match="used up"):
        start(run, token, 1, "b", None)


def test_a_device_that_is_ahead_of_a_restored_database_is_no_copy(run):
    run.create(0)
    token = run.enrol().device_token
    start(run, token, 1, "a", None)
    assert start(run, token, 3, "c", "b") is None


def test_a_token_may_burst_and_then_keeps_to_its_rate():
    now = 0.0
    rates = Rates(lambda: now)

    def allowed(token):
        for count in range(2 * BURST):
            try:
                rates.spend(token)
            except RefusedError:
                return count
        return None

    assert allowed("one") == pytest.approx(BURST, abs=1) == allowed("other")
    now += 1
    assert allowed("one") == pytest.approx(REQUESTS_A_SECOND, abs=1)


def test_a_copy_that_enrols_with_a_new_join_token_leaves_the_original_its_own(run):
    run.create(0, join_token_uses=1)
    request = enrolment_request()
    token = run.enrol(request=request).device_token
    start(run, token, 1, "a", None)
    fresh = run.coordinator.access.create_token(ADMIN, NewToken(role="join", federation="f")).token
    assert start(run, run.enrol(fresh, request).device_token, 1, "b", None)
    assert start(run, token, 2, "c", "a") is None and run.status().devices == 2
