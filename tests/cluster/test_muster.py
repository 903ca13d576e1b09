"""Seeded losses among supervisors that share a real folder and a simulated clock, and take turns to run."""

import heapq
import itertools
import random
import threading
from types import SimpleNamespace

import pytest

from hangdog.cluster import entries, muster, places, shared_log
from hangdog.cluster.coordinator import Coordinator
from hangdog.cluster.identity import NodeIdentity
from hangdog.cluster.messages import Answer, End, Start, frees_lead

SIZE, TICK_S, TROUBLED_S, CALM_S = 3, 0.5, 120, 150


class Killed(BaseException):
    pass


class World:
    def __init__(self, folder, seed, least):
        self.folder, self.chance, self.least = folder, random.Random(seed), least
        self.time, self.nodes, self.posted, self.saves, self.errors = 0.0, [], [], [], []
        self._queue, self._order, self._back = [], itertools.count(), threading.Semaphore(0)

    def add(self, index):
        self.nodes.append(node := Node(self, index))
        threading.Thread(target=node.live, daemon=True).start()
        self.wake(node, 0)

    def wake(self, node, after_s):
        heapq.heappush(self._queue, (self.time + after_s, next(self._order), node))

    def give_back(self):
        self._back.release()

    def run(self, seconds):
        end = self.time + seconds
        while self._queue and self._queue[0][0] <= end:
            self.time, _, node = heapq.heappop(self._queue)
            if self.time < node.frozen_until and not node.is_killed:
                self.wake(node, node.frozen_until - self.time)
            else:
                node.turn.release()
                self._back.acquire()
        self.time = end

    @property
    def starts(self):
        return [each for each in self.posted if isinstance(each.entry, Start) and each.entry.go]

    def is_broken(self, attempt):
        """Return whether the ranks of this attempt wait for a node that is not there."""
        return len([each for each in self.nodes if each.attempt == attempt and each.is_up]) < self.wanted(attempt)

    def wanted(self, attempt):
        return len(self.starts[attempt - 1].entry.places) if attempt else SIZE


class Node:
    """Does what a supervisor does, with a job that only runs or waits."""

    def __init__(self, world, index):
        self._world, self._index, self.turn = world, index, threading.Semaphore(0)
        self.frozen_until, self.is_killed, self.attempt, self.attempts, self.log = 0.0, False, None, [], None

    @property
    def is_up(self):
        return not self.is_killed and self.frozen_until <= self._world.time

    def now(self):
        return self._world.time

    def _pause(self, seconds):
        self._world.wake(self, seconds)
        self._world.give_back()
        self.turn.acquire()
        if self.is_killed:
            raise Killed

    def sleep(self, seconds):
        self._pause(max(seconds, TICK_S))
        self.log.poll()

    def finish(self, function, *args):
        if self._world.chance.random() < 0.2:  # Any other node may act between two calls, or this one be frozen.
            self._pause(0.1)
        return function(*args)

    def live(self):
        self.turn.acquire()
        try:
            identity = NodeIdentity(
                f"n{self._index}", SIZE, self._index, launch="l", places="p", least=self._world.least
            )
            self.log = shared_log.SharedLog(self._world.folder, places.take_place(self._world.folder, identity))
            self.name, self._may_replace = self.log.identity.node, self._index < SIZE
            self.log.poll()
            while self._muster(self._stand_by() if self.log.stands_by else self._attempt()):
                pass
        except Killed:
            pass
        except Exception as error:
            self._world.errors.append(error)
        self.is_killed = True
        self._world.give_back()

    def _stand_by(self):
        may_replace, self._may_replace = self._may_replace, False
        return muster.stand_by(self.log, self, may_replace)

    def _attempt(self):
        world, cluster = self._world, Coordinator(self.log.identity, self.log, self)
        self.attempts.append(attempt := self.log.starts)
        self.attempt, broken_s = attempt, 0.0
        while not cluster.end:
            self.sleep(TICK_S)
            list(cluster.news())
            broken_s = broken_s + TICK_S if world.is_broken(attempt) else 0.0
            if not cluster.end and (broken_s > 5 or cluster.has_newcomer) and cluster.take_turn():
                lost = [each.name for each in world.nodes if each.log and not each.is_up]
                cluster.end_turn(End("crashed", "", restart=True, lost=lost))
        if not cluster.is_barred():
            world.saves.append((attempt, len(world.starts)))
        for _ in range(world.chance.randrange(8)):  # Its processes take a while to end.
            self.sleep(TICK_S)
        self.attempt = None
        return cluster.end

    def _muster(self, end):
        if end and not end.halted:
            self.log.offer(Answer(ready=True, index=self._index))
            return muster.Muster(self.log, self, muster.Terms(1000, lambda _: None, lambda *_: None)).run(end).go
        return bool(end)


@pytest.fixture
def world(request, tmp_path, monkeypatch):
    made = World(tmp_path, request.param, least=2 if request.param % 3 == 0 else None)

    def append(folder, number, entry, stock=entries.append):
        if is_ours := stock(folder, number, entry):
            running = {each.name for each in made.nodes if each.attempt is not None and not each.is_killed}
            author = next(each for each in made.nodes if each.log and each.name == entry.by and not each.is_killed)
            made.posted.append(SimpleNamespace(entry=entry, time=made.time, running=running, author=author))
        return is_ours

    monkeypatch.setattr(entries, "append", append)
    monkeypatch.setattr(shared_log, "time", SimpleNamespace(time=lambda: made.time, monotonic=lambda: made.time))
    monkeypatch.setattr(shared_log, "Guard", lambda _: lambda function, *args: function(*args))
    monkeypatch.setattr(shared_log.SharedLog, "_follow", lambda _: None)
    yield made
    for node in made.nodes:
        node.is_killed = True
    made.run(1000)


SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 200))]


@pytest.mark.parametrize("world", SEEDS, indirect=True)
def test_one_node_leads_and_a_restart_is_on_all_nodes(world):
    for index in range(SIZE + 1):
        world.add(index)
    world.run(5)
    world.nodes[0].frozen_until = 40
    while world.time < TROUBLED_S:
        leader = world.posted[-1].author if world.posted and world.chance.random() < 0.4 else None
        living = [each for each in world.nodes if not each.is_killed]
        victim = leader if leader in living else world.chance.choice(living)
        if world.chance.random() < 0.5:
            victim.frozen_until = world.time + world.chance.choice((3, 15, 60))
        else:
            victim.is_killed = True
            world.run(world.chance.uniform(1, 20))
            world.add(victim._index)
        world.run(world.chance.uniform(1, 25))
    world.run(CALM_S)

    assert not world.errors
    for last, each in itertools.pairwise(world.posted):  # A leader is replaced only once its lease is over.
        assert each.author is last.author or frees_lead(last.entry) or each.time > last.time + shared_log.LEASE_S
    assert [each.entry.starts for each in world.starts] == list(range(len(world.starts)))
    for start in world.starts:
        roster = start.entry.places
        assert len(set(roster.values())) == len(roster) >= (world.least or SIZE)
        assert not start.running & roster.keys()
    assert all(attempt == latest for attempt, latest in world.saves)
    running = {each.name: each.attempt for each in world.nodes if each.attempt is not None and not each.is_killed}
    assert world.starts and running.keys() >= world.starts[-1].entry.places.keys()
    assert set(running.values()) == {len(world.starts)} and len(running) <= SIZE
