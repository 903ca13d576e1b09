"""The supervisor's view, through the driver, of a job's workers on a Ray cluster that was started first."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...cluster.pooling import Pool
from ...collect.probe_client.probes import Page, Probes
from ...deadline import stop_if_cancelled
from ...model.evidence import Evidence
from ...model.nodes import name_nodes
from ...model.notices import Notice
from ...model.packing import EvidenceUnpacker, pack
from ...model.samples import RankSample
from ...model.status import RankStatus
from ...notices import blind_spot
from ...probe import wire
from .messages import AgentHeartbeat, LookResult, Orders, Script, store_key

BETWEEN_POLLS_S, BETWEEN_ASKS_S = 0.4, 0.1
ANSWER_S, LOOK_S = 2.0, 12.0
SILENT_S = 20.0  # an agent that has not written for this long is not waited for
UNSEEN_S = 20.0  # from a driver's first result, by when its workers would have reported
LONGEST_SCRIPT = 150_000  # a probe takes no longer request

NO_WORKER_SEEN = (
    "None of this job's Ray workers is seen: their cluster was started first, and they do not report. Only a "
    "`ray.get` that returns counts as progress. Install hangdog in the Python that they run, on every node."
)


@dataclass
class _Heard:
    heartbeat: AgentHeartbeat
    when: float


class RayClient:
    """Exchanges messages with the agents that watch the job's Ray workers. It is idle for any other job."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.progress = self.life = 0  # as in `Pulse`
        self._orders = Orders()
        self._heard: dict[str, _Heard] = {}
        self._key = ""
        self._polled = 0.0
        self._results, self._first_result = 0, float("inf")

    @property
    def _living(self) -> dict[str, AgentHeartbeat]:
        return {own: each.heartbeat for own, each in self._heard.items() if self._polled - each.when < SILENT_S}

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
        messages, self._polled = self._exchange_messages("heartbeat"), time.monotonic()
        if messages is None:
            return
        newcomers = messages.keys() - self._heard.keys()
        self._heard = {own: each for own, each in self._heard.items() if own in messages or not messages}
        for own, message in messages.items():
            self._take_in(own, msgspec.json.decode(message, type=AgentHeartbeat))
        if newcomers:
            self._send_script()

    def _take_in(self, own: str, heartbeat: AgentHeartbeat) -> None:
        before = self._heard[own].heartbeat if own in self._heard else AgentHeartbeat("")
        if heartbeat.progress != before.progress:
            self.progress += 1
        if heartbeat.life != before.life:
            self.life += 1
        if heartbeat.beat != before.beat:
            self._heard[own] = _Heard(heartbeat, self._polled)

    @property
    def samples(self) -> list[RankSample]:
        return [sample for each in self._living.values() for sample in each.samples]

    def notices(self) -> list[Notice]:
        """Return the agents' latest notices, and one if no agent reports."""
        if self._polled - self._first_result > UNSEEN_S and self._is_blind():
            return [blind_spot.notice("ray", NO_WORKER_SEEN)]
        told = ((each.node, notice) for each in self._living.values() for notice in each.notices)
        return [replace(notice, summary=f"{node}: {notice.summary}") for node, notice in told]

    def watch_work(self, limit_s: float) -> None:
        self._orders.work_samples, self._orders.limit_s = self._orders.work_samples + 1, limit_s

    def order_a_look(self, thorough: bool, stalled: bool) -> None:
        if self._heard:
            self._orders = replace(self._orders, looks=self._orders.looks + 1, thorough=thorough, stalled=stalled)
            self._exchange_messages("nothing")

    def pool_with(self, node: str, evidence: Evidence) -> tuple[Evidence, list[float | None]]:
        """Return this node's snapshot merged with the Ray nodes', and the age of each one's last collective."""
        looks = dict(self._gather()) if self._heard else {}
        if looks:
            pool, own_sources = Pool(EvidenceUnpacker()), evidence.sources
            pool.add(node, msgspec.Raw(pack(evidence)))
            for agent, look in sorted(looks.items()):
                pool.add(self._heard[agent].heartbeat.node if agent in self._heard else agent, look.evidence)
            evidence = pool.evidence()
            evidence.sources |= own_sources
        snapshot = evidence.snapshots[-1]
        if silent := [each.heartbeat.node for own, each in self._heard.items() if own not in looks]:
            snapshot.gaps += (f"The job's Ray workers on {name_nodes(silent)} gave no answer.",)
        if (driver := self._driver()) and self._is_blind() and self._results:
            for process in (each for each in snapshot.processes if each.pid == driver.pid):
                process.blind_spot = NO_WORKER_SEEN
        return evidence, [look.collective_s for look in looks.values()]

    def _gather(self) -> Iterator[tuple[str, LookResult]]:
        deadline, messages = time.monotonic() + LOOK_S, dict[str, bytes]()
        while self._living.keys() - messages.keys() and time.monotonic() < deadline:
            time.sleep(BETWEEN_ASKS_S)
            stop_if_cancelled()
            if (more := self._exchange_messages("looks", self._orders.looks)) is None and not self._driver():
                break
            messages |= more or {}
        return ((own, msgspec.json.decode(message, type=LookResult)) for own, message in messages.items())

    def _driver(self) -> Page | None:
        page = next((each for each in self._probes.pages.values() if "ray_job" in each.notes), None)
        if page and page.notes["ray_job"] != self._key:  # it has called `ray.init` anew
            self._key, self._heard = page.notes["ray_job"], {}
        return page

    def _is_blind(self) -> bool:
        """Return whether none of the job's Ray workers is being monitored, on this node or any other."""
        return not self._heard and not any("ray_store" in page.notes for page in self._probes.pages.values())

    def _exchange_messages(self, *box: object, script: Script | None = None) -> dict[str, bytes] | None:
        """Send requests to the Ray nodes, and return their messages under the key `box`, or None on failure."""
        driver = self._driver()
        if driver is None:
            return None
        posted = {"script": script, "orders": self._orders if self._heard else None}
        put = {store_key(self._key, name): msgspec.json.encode(message) for name, message in posted.items() if message}
        request: wire.Request = {"ask": "ray_store", "put": put, "get": store_key(self._key, *box, "")}
        answer = self._probes.ask({driver.pid: request}, ANSWER_S).get(driver.pid)
        if not answer or "failed" in answer:
            return None
        self._note_results(answer["results"])
        return {where.decode().rpartition("/")[2]: message for where, message in answer["messages"].items()}

    def _note_results(self, results: int) -> None:
        if results != self._results and self._is_blind():
            self.progress, self.life = self.progress + 1, self.life + 1
            self._first_result = min(self._first_result, time.monotonic())
        self._results = results

    def _send_script(self) -> None:
        driver = self._driver()
        with contextlib.suppress(OSError, UnicodeError):
            if driver and (file := driver.notes.get("main_file")) and Path(file).stat().st_size < LONGEST_SCRIPT:
                self._exchange_messages("nothing", script=Script(file, Path(file).read_text("utf-8")))
