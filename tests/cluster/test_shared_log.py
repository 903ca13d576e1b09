import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hangdog import fs
from hangdog.cluster import entries, shared_log
from hangdog.cluster.identity import NodeIdentity
from hangdog.cluster.messages import Answer, End, KeepLead, Look, Rest
from hangdog.cluster.shared_log import LostLead, SharedLog
from hangdog.deadline import Guard
from tests.support.jobs import wait_for


@pytest.fixture
def join(tmp_path):
    members = []

    def joined(node):
        members.append(member := SharedLog(tmp_path, NodeIdentity(node, 3, launch="launch")))
        member.listen(0)
        wait_for((tmp_path / "cluster/launch/members" / node).exists)
        return member

    yield joined
    for member in members:
        member.leave(Answer())


def next_entry(member):
    return wait_for(lambda: next(member.news(), None))


def test_racing_writers_make_one_log_and_lose_nothing_that_they_were_told_is_in_it(tmp_path):
    def write(name):
        won = []
        while (number := entries.last_number(tmp_path) + 1) <= entries.KEPT:
            if entries.append(tmp_path, number, KeepLead(by=name)):
                won.append((number, name))
        return won

    with ThreadPoolExecutor(8) as threads:
        claims = sorted(claim for won in threads.map(write, "abcdefgh") for claim in won)
    assert claims == [(number, entry.by) for number, entry in entries.read_after(tmp_path, 0)]
    assert len(claims) == len(os.listdir(tmp_path)) == entries.KEPT


def test_the_log_is_bounded_and_a_sleeper_cannot_write_in_the_part_that_was_cleared(tmp_path):
    for number in range(1, 3 * entries.KEPT):
        assert entries.append(tmp_path, number, KeepLead())
    assert not entries.append(tmp_path, 2, End("hung", "", restart=False))
    assert [type(entry) for _, entry in entries.read_after(tmp_path, 0)] == [KeepLead] * entries.KEPT


def test_a_link_whose_reply_was_lost_still_counts_as_ours(tmp_path, monkeypatch):
    def link_twice(*paths, link=os.link):
        link(*paths)
        link(*paths)

    monkeypatch.setattr(os, "link", link_twice)
    assert fs.create(tmp_path / "entry", b"ours")
    assert not fs.create(tmp_path / "entry", b"theirs")


def test_a_node_that_has_not_heard_the_last_entry_cannot_write_the_next(join):
    first, second = join("a"), join("b")
    first.post(KeepLead())
    with pytest.raises(LostLead):
        second.post(KeepLead())
    assert next_entry(second).entry.by == "a"
    assert not second.lead_is_free()
    first.post(Rest())
    next_entry(second)
    assert second.lead_is_free()


def test_a_leader_that_stops_showing_life_is_replaced(join, monkeypatch):
    monkeypatch.setattr(shared_log, "LEASE_S", 0.2)
    monkeypatch.setattr(shared_log, "BEAT_S", 1000)
    first, second = join("a"), join("b")
    first.post(KeepLead())
    next_entry(second)
    wait_for(second.lead_is_free)
    second.post(KeepLead())
    with pytest.raises(LostLead):
        first.post(End("hung", "", restart=False))


def test_a_node_that_does_not_answer_is_left_out(join):
    first, second, _ = join("a"), join("b"), join("c")
    first.post(Look())
    second.answer(next_entry(second), Answer(progress=7))
    answers = {}
    for pause_s in first.gather(first.others(), 100, answers.__setitem__):
        if answers:
            break
        time.sleep(pause_s)
    for pause_s in first.gather({"c"}, 0.1, answers.__setitem__):
        time.sleep(pause_s)
    assert {node: answer.progress for node, answer in answers.items()} == {"b": 7}


def test_a_later_launch_hears_neither_the_orders_nor_the_farewells_of_an_earlier_one(join):
    old = join("a")
    old.post(End("hung", "", restart=False))
    old.leave(Answer())
    new, other = join("b"), join("c")
    other.post(KeepLead())
    assert isinstance(next_entry(new).entry, KeepLead)
    assert new.farewells() == {}
    other.leave(Answer(progress=3))
    assert {node: answer.progress for node, answer in new.farewells().items()} == {"c": 3}


@pytest.mark.parametrize("skew_s", [-3600, -5, 0, 5, 3600])
def test_another_clock_is_measured_to_within_the_time_that_an_answer_takes_to_be_seen(skew_s):
    answer = Answer(asked_at=1002 + skew_s, sent_at=1003 + skew_s)
    measured = shared_log._ahead_s(1000, answer, seen_at=1003.05)
    assert measured == pytest.approx(skew_s, abs=0.051 if skew_s else 0)


def test_one_call_waits_for_a_hung_file_system_and_the_rest_fail_at_once():
    guard, server, calls = Guard(0.1), threading.Event(), []
    with pytest.raises(TimeoutError):
        guard(server.wait)
    with pytest.raises(TimeoutError):
        guard(calls.append, "while it hangs")
    server.set()
    guard.seconds = 100
    wait_for(lambda: not guard._stuck.is_alive())
    guard(calls.append, "afterwards")
    assert calls == ["afterwards"]


def test_a_moving_job_only_lists_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_log, "IDLE_POLL_S", 0.01)
    member = SharedLog(tmp_path, NodeIdentity("a", 2, launch="launch"))
    wait_for((tmp_path / "cluster/launch/members/a").exists)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    time.sleep(0.2)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    member.leave(Answer())
