"""The pure function that picks a device's next step, and the retry policy beside it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_sdk import Phase, RefusedError, StateError, UnreachableError, WorkerError
from edge_sdk.agent.inbox import Chore, Errand
from edge_sdk.agent.retries import Record, ends_run, retry_delay
from edge_sdk.agent.steps import CheckIn, Do, Run, Session, Situation, Wait, next_step
from fedfit_core.messages.protocol import RESTING_REASON, Progress, Task

NOW = 100.0
TASK = Task(id=1, round=1, last_round=None, rung=0, seed=0, seconds_left=9)


def progress(**changes):
    usual = {"version": 3, "rounds_completed": 3, "finished": False, "closing_soon": False}
    return Progress(**usual | changes, deadline_seconds=300, waiting_for="others")


def settled(**changes):
    """A session in which nothing is due."""
    times = dict.fromkeys(("listed_at", "idle_since", "heard_at", "told_at"), NOW)
    return Session(**times | {"progress": progress(), "personalised_from": (3, "")} | changes)


def step(run=None, seen=None, now=NOW, **session):
    return next_step(Run(**run or {}, session=settled(**session)), Situation(**seen or {}), now)


def waits(detail, seconds, phase=Phase.WAITING, **how):
    return Wait(phase, detail, seconds, **how)


DONE = {"rounds": 1, "record": Record(rounds=1, last_round=4)}
LEFT = {"absence": "its run has ended"}
LATEST = {"has_latest_model": True}
STALE = {"progress": progress(version=4), "personalised_at": NOW - 5}


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (step(), Do.ASK),
        (step(task=TASK), Do.TRAIN),
        (step(progress=None), CheckIn(None)),
        (step(progress=None, takes_part=False), CheckIn("it only fetches a model")),
        (step(personalised_from=None), Do.PERSONALISE),
        (step(seen=LATEST, personalised_from=None), Do.ASK),
        (
            step({"paused": True}, LATEST | {"obstacle": "paused"}, personalised_from=None),
            Do.PERSONALISE,
        ),
        (step(seen=LATEST, personalised_from=None, has_asked=True), Do.PERSONALISE),
        (step(seen=LATEST | {"has_labels": False}, personalised_from=None), Do.PERSONALISE),
        (step(DONE, LATEST, now=NOW + 16, personalised_from=None, **LEFT), Do.PERSONALISE),
        (step({"must_list": True}), Do.LOAD),
        (step({"must_list": True}, upkeep_done={Do.LOAD}), Do.ASK),
        (step(now=NOW + 1), Do.LOAD),
        (step(seen={"listing_seconds": 0.3}, now=NOW + 199), Do.ASK),
        (step(seen={"listing_seconds": 0.3}, now=NOW + 201), Do.LOAD),
        (step(**STALE, personalising_seconds=0.4), Do.PERSONALISE),
        (step(**STALE, personalising_seconds=0.6), Do.ASK),
        (
            step(seen={"is_up_to_date": True}, **STALE, personalising_seconds=9, has_asked=True),
            Do.PERSONALISE,
        ),
        (step(seen={"lacks_model": True}, **STALE, personalising_seconds=9), Do.PERSONALISE),
        (step(seen={"has_update": True, "obstacle": "hot"}), Do.UPLOAD),
        (step(seen={"has_update": True, "obstacle": "hot"}, is_collecting=True), CheckIn("hot")),
        (step(seen={"has_update": True}, is_collecting=True, absence="hot"), CheckIn(None)),
        (step(DONE, {"has_update": True}, is_collecting=True), Do.UPLOAD),
        (step(seen={"has_labels": False}), CheckIn("it has no labelled images")),
        (step(seen={"is_up_to_date": True}), CheckIn("its images have not changed")),
        (step({"rounds": 2}, {"is_up_to_date": True}), Do.ASK),
        (step(progress=progress(resting=True)), Do.ASK),
        (
            step(seen={"has_new_samples": False}, progress=progress(resting=True)),
            CheckIn(RESTING_REASON),
        ),
        (step(asks_at=NOW + 7), waits("for its turn; others", 7, polls=False)),
        (step(DONE), CheckIn("its run has ended")),
        (step(DONE, **LEFT), waits("others", 2)),
        (step(DONE, now=NOW + 16, **LEFT), Do.FINISH),
        (
            step(DONE, now=NOW + 16, progress=progress(closing_soon=True), **LEFT),
            waits("others", 2),
        ),
        (step(DONE, progress=progress(version=4, rounds_completed=4), **LEFT), Do.PERSONALISE),
        (step({"trouble": "away", "retries_at": NOW + 3}), waits("away", 3, polls=False)),
        (next_step(Run(), Situation(), 0), Do.CONNECT),
        (next_step(Run(wanted=False), Situation(), 0), Do.END),
        (next_step(Run.of(Errand(Chore.REBUILD)), Situation(), 0), Do.ERRAND),
    ],
)
def test_the_next_step(found, expected):
    assert found == expected


MOMENTS, FLAGS = st.sampled_from([0.0, NOW - 3, NOW]), st.booleans()
REASONS = st.sampled_from([None, "hot", RESTING_REASON, "its run has ended"])
SESSIONS = st.builds(
    settled,
    progress=st.builds(progress, finished=FLAGS, resting=FLAGS, version=st.integers(3, 4)),
    takes_part=FLAGS,
    inability=st.sampled_from([None, "no torch"]),
    absence=REASONS,
    is_collecting=FLAGS,
    owes_fine_tuning=FLAGS,
    **dict.fromkeys(("listed_at", "idle_since", "heard_at", "told_at"), MOMENTS),
)
RUNS = st.builds(
    Run,
    session=SESSIONS,
    rounds=st.sampled_from([None, 0, 2]),
    record=st.builds(Record, rounds=st.integers(0, 2), last_round=st.integers(0, 4)),
    **dict.fromkeys(("follows", "paused", "must_list"), FLAGS),
)
SITUATIONS = st.builds(
    Situation,
    obstacle=st.sampled_from([None, "hot"]),
    listing_seconds=st.sampled_from([0.0, 0.01, 9.0]),
    **dict.fromkeys(("has_labels", "has_new_samples", "is_up_to_date", "has_update"), FLAGS),
)


@settings(max_examples=400)
@given(RUNS, SITUATIONS)
def test_it_asks_for_work_only_when_it_can_do_it_and_never_ends_with_an_update_unsent(run, seen):
    before, session = repr(run), run.session
    chosen = next_step(run, seen, NOW)
    assert repr(run) == before
    if chosen == Do.ASK:
        assert session.takes_part and seen.has_labels and not session.progress.finished
        assert not (seen.obstacle or seen.has_update or session.inability or run.rounds_left == 0)
    if seen.has_update:
        assert chosen not in (Do.FINISH, Do.END)
    if isinstance(chosen, Wait):
        assert 0 <= chosen.seconds <= 25 and (chosen.polls or chosen.seconds)


@pytest.mark.parametrize(
    ("error", "ends_at_first", "ends_later"),
    [
        (WorkerError("it crashed"), True, False),
        (RefusedError("invalid", "the update was refused"), True, False),
        (RefusedError("unauthorised", "it does not know this device"), False, False),
        (StateError("the disk is full"), False, False),
        (RefusedError("upgrade_required", "upgrade"), True, True),
    ],
    ids=str,
)
def test_repeated_failures_end_only_a_device_that_has_never_trained(
    error, ends_at_first, ends_later
):
    assert ends_run(error, Record(token=True), repeats=5) == ends_at_first
    assert ends_run(error, Record(token=True, training=True), repeats=500) == ends_later


def test_only_the_same_failure_repeats_and_a_round_or_a_long_calm_starts_the_count_again():
    record = Record()
    assert [record.note_failure(OSError(text), 1) for text in "aabbb"] == [1, 2, 1, 2, 3]
    record.note_round(7)
    assert [record.note_failure(OSError("b"), now) for now in (2, 3, 2000)] == [1, 2, 1]


@given(st.integers(1, 10_000), st.sampled_from([None, 5, 1e9]), st.integers())
def test_a_delay_doubles_within_bounds_and_keeps_to_a_hint(failures, hint, seed):
    waited, backoff = min(hint or 0, 3600), 0.25 * 2 ** min(failures - 1, 30)
    for error, least, most in (
        (UnreachableError("away", hint), waited, min(backoff, 30)),
        (OSError(), 0, min(backoff, 300)),
    ):
        assert least + most / 2 <= retry_delay(error, failures, random.Random(seed)) <= least + most
