"""The supervisor's view, through the driver, of a job's workers on a Ray cluster that was started first."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...collect.probe_client.probes import Page, Probes
from ...deadline import stop_if_cancelled
from ...model.evidence import Evidence
from ...model.nodes import name_nodes
from ...model.packing import EvidenceUnpacker
from ...model.status import RankStatus
from .messages import Orders, Script, Sighting, Tidings, address

BETWEEN_POLLS_S, BETWEEN_ASKS_S = 0.4, 0.1
ANSWER_S, LOOK_S = 2.0, 12.0
SILENT_S = 20.0  # an outpost that has not written for this long is not waited for
UNSEEN_S = 20.0  # from a driver's first result, by when its workers would have reported
LONGEST_SCRIPT = 150_000  # a probe takes no longer request

NO_WORKER_SEEN = (
    "None of this job's Ray workers is seen: their cluster was started first, and they do not report. Install hangdog "
    "in the Python that they run, on every node. Until then, only a `ray.get` that returns counts as progress."
)


@dataclass
class _Heard:
    tidings: Tidings
    when: float


class Outposts:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.progress = self.life = 0  # as in `Pulse`
        self._orders = Orders()
        self._heard: dict[str, _Heard] = {}
        self._key = ""
        self._polled = 0.0
        self._results, self._first_result = 0, float("inf")
        self._warned: set[str] = set()

    @property
    def _living(self) -> dict[str, Tidings]:
        return {own: each.tidings for own, each in self._heard.items() if self._polled - each.when < SILENT_S}

    @property
    def ranks(self) -> list[RankStatus]:
        return [rank for each in self._living.values() for rank in each.ranks]

    @property
    def patience_s(self) -> float:
        return max((each.patience_s for each in self._living.values()), default=0.0)

    def poll(self) -> None:
        if time.monotonic() - self._polled < BETWEEN_POLLS_S or not self._driver():
            return
        self._orders.beat += 1
        letters, self._polled = self._mail("tidings"), time.monotonic()
        if letters is None:
            return
        newcomers = letters.keys() - self._heard.keys()
        self._heard = {own: each for own, each in self._heard.items() if own in letters or not letters}
        for own, letter in letters.items():
            self._take_in(own, msgspec.json.decode(letter, type=Tidings))
        if newcomers:
            self._send_script()

    def _take_in(self, own: str, tidings: Tidings) -> None:
        before = self._heard[own].tidings if own in self._heard else Tidings("")
        self.progress += tidings.progress != before.progress
        self.life += tidings.life != before.life
        if tidings.beat != before.beat:
            self._heard[own] = _Heard(tidings, self._polled)

    def warnings(self) -> list[str]:
        """Those that are new."""
        told = [f"{each.node}: {warning}" for each in self._living.values() for warning in each.warnings]
        told += [NO_WORKER_SEEN] if self._polled - self._first_result > UNSEEN_S and self._is_blind() else []
        new = [each for each in told if each not in self._warned]
        self._warned.update(new)
        return new

    def watch_work(self, limit_s: float) -> None:
        self._orders.work_samples, self._orders.limit_s = self._orders.work_samples + 1, limit_s

    def order_a_look(self, thorough: bool, stalled: bool) -> None:
        if self._heard:
            self._orders = replace(self._orders, looks=self._orders.looks + 1, thorough=thorough, stalled=stalled)
            self._mail("nothing")

    def add_to(self, evidence: Evidence) -> list[float]:
        """Adds what the outposts saw to a look of this node. Gives how long ago their ranks' last collectives began."""
        snapshot, unpacker, ages = evidence.snapshots[-1], EvidenceUnpacker(), []
        sightings = dict(self._gather()) if self._heard else {}
        for _, sighting in sorted(sightings.items()):
            theirs = unpacker.unpack(sighting.evidence)
            _merge(evidence, theirs)
            ages += [] if sighting.collective_s is None else [sighting.collective_s]
        if silent := [each.tidings.node for own, each in self._heard.items() if own not in sightings]:
            snapshot.gaps += (f"The job's Ray workers on {name_nodes(silent)} gave no answer.",)
        if (driver := self._driver()) and self._is_blind() and self._results:
            for process in (each for each in snapshot.processes if each.pid == driver.pid):
                process.blind_spot = NO_WORKER_SEEN
        return ages

    def _gather(self) -> Iterator[tuple[str, Sighting]]:
        deadline, letters = time.monotonic() + LOOK_S, dict[str, bytes]()
        while self._living.keys() - letters.keys() and time.monotonic() < deadline:
            time.sleep(BETWEEN_ASKS_S)
            stop_if_cancelled()
            if (more := self._mail("sightings", self._orders.looks)) is None and not self._driver():
                break
            letters |= more or {}
        return ((own, msgspec.json.decode(letter, type=Sighting)) for own, letter in letters.items())

    def _driver(self) -> Page | None:
        page = next((each for each in self._probes.pages.values() if "outposts" in each.notes), None)
        if page and page.notes["outposts"] != self._key:  # it has called `ray.init` anew
            self._key, self._heard = page.notes["outposts"], {}
        return page

    def _is_blind(self) -> bool:
        """The workers of a cluster that the job's own script started report to this node's folder."""
        return not self._heard and not any("ray_store" in page.notes for page in self._probes.pages.values())

    def _mail(self, *box: object, script: Script | None = None) -> dict[str, bytes] | None:
        """Posts the orders, and gives the letters in a box by their senders. None if the driver did not answer."""
        driver = self._driver()
        if driver is None:
            return None
        posted = {"script": script, "orders": self._orders if self._heard else None}
        put = {address(self._key, name): msgspec.json.encode(letter) for name, letter in posted.items() if letter}
        request = {"ask": "mail", "put": put, "get": address(self._key, *box, "")}
        answer = self._probes.ask({driver.pid: request}, ANSWER_S).get(driver.pid)
        if not answer or "failed" in answer:
            return None
        self._note_results(answer["results"])
        return {where.decode().rpartition("/")[2]: letter for where, letter in answer["letters"].items()}

    def _note_results(self, results: int) -> None:
        if results != self._results and self._is_blind():
            self.progress, self.life = self.progress + 1, self.life + 1
            self._first_result = min(self._first_result, time.monotonic())
        self._results = results

    def _send_script(self) -> None:
        driver = self._driver()
        with contextlib.suppress(OSError, UnicodeError):
            if driver and (file := driver.notes.get("main_file")) and Path(file).stat().st_size < LONGEST_SCRIPT:
                self._mail("nothing", script=Script(file, Path(file).read_text("utf-8")))


def _merge(ours: Evidence, theirs: Evidence) -> None:
    snapshot, other = ours.snapshots[-1], theirs.snapshots[-1]
    snapshot.processes += other.processes
    snapshot.groups |= other.groups
    snapshot.gpus = tuple({gpu.uuid: gpu for gpu in (*snapshot.gpus, *other.gpus)}.values())
    snapshot.gaps = tuple(dict.fromkeys((*snapshot.gaps, *other.gaps)))
    ours.events += theirs.events
    ours.sources = theirs.sources | ours.sources
    ours.history += theirs.history
