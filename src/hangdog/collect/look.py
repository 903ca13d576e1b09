"""Takes one look at the job's processes on this node, from every source that can see them.

The probes answer first and /proc is read last. So a thread whose switch count is the same in two looks
slept through the whole of the second one's questions.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec

from ..deadline import each_within, stop_if_cancelled
from ..libraries import FRAMEWORK_MODULES, role_on
from ..libraries.base import Role
from ..libraries.torch_data import runs_worker
from ..model.base import Frame, Source, Stack
from ..model.collectives import Group
from ..model.evidence import Snapshot
from ..model.processes import Exit, Process
from ..model.threads import NativeCall, Thread
from ..probe import wire
from . import calls
from .collectives.groups import apply_groups, histories_in, unseen_backends
from .collectives.ranks import assign_ranks
from .kernel import procfs, sockets
from .kernel.procfs import KernelView
from .probe_client import answers, cells, notes, unanswered
from .probe_client.probes import Message, Probes
from .source.branches import BranchReader
from .source.reader import SourceReader

ANSWER_S = 1.0
SLOW_ANSWER_S = 10.0  # for a probe that has just shown that it can answer
PROC_S = 5.0


class JobReader:
    def __init__(self, node: str, probes: Probes, started: float, outside: Collection[str]) -> None:
        """Set up a reader of a job's processes. `outside` names the pipes and sockets shared with other processes."""
        self.node = node
        self.probes = probes
        self.exits: dict[int, int] = {}  # statuses of the processes that we reaped ourselves
        self.texts: dict[str, str] = {}  # of source files that are on another node
        self._outside = outside
        self._source = SourceReader(started, lambda file: self.texts.get(file) or cells.text_of(probes, file))
        self._branches = BranchReader(self._source)
        self._explains = False  # whether the last look could end up in a report
        self._before: dict[int, Thread] = {}  # the threads of the last look that `describe_calls` was given

    def look(self, pids: Collection[int], *, thorough: bool = False, spinning: Collection[int] = ()) -> Snapshot:
        """Return a snapshot of these processes' threads, stacks, locks and collectives.

        A process that is running on a CPU gives only its stacks, unless `thorough` is set or it is in `spinning`.
        """
        self.probes.refresh()
        mains = {pid: main for pid in pids if (main := procfs.read_thread(pid, pid))}
        awake = [pid for pid, main in mains.items() if main.state not in "TZ"]
        closely = {pid for pid in awake if thorough or mains[pid].state != "R" or pid in spinning}
        surveys = self._survey(awake, closely, thorough)
        answered = {pid: survey for pid, survey in surveys.items() if survey}
        inspections = self._inspect({pid: survey for pid, survey in answered.items() if pid in closely}, thorough)

        views, unread = self._read_proc(mains)
        self._borrow_syscalls({pid: view for pid, view in views.items() if pid in answered})

        groups: dict[str, Group] = {}
        for pid, view in views.items():
            self._add_notes(view.process, answered.get(pid))
            if view.process.exit:
                continue
            if pid in answered:
                answers.apply(view, answered[pid], inspections.get(pid), groups)
            else:
                self._add_outside_view(view.process, pid in surveys or pid not in awake)
                self._add_exit_view(view.process, groups)
        processes = {pid: view.process for pid, view in views.items()}
        no_stacks = unanswered.add_stacks(processes.values(), self.probes)
        self._describe_descriptors(processes)
        self._add_family(processes, answered)
        self._add_ways(processes, inspections, thorough)
        gaps = (*self._gaps(unread, views.values()), *no_stacks, *unseen_backends(processes.values(), groups))
        return Snapshot(time.time(), tuple(processes.values()), groups, gaps=gaps)

    def describe_calls(self, snapshot: Snapshot, thorough: bool) -> None:
        """Add to a thorough snapshot what is inside its threads' calls. Any other is only kept to compare with."""
        if thorough:
            snapshot.gaps += tuple(calls.add_to(snapshot.processes, self._before, self.probes, self._source))
        self._before = {thread.tid: thread for process in snapshot.processes for thread in process.threads}

    def _read_proc(self, mains: dict[int, Thread]) -> tuple[dict[int, KernelView], set[int]]:
        """Read each pid in `mains` from /proc. Return the results by pid, and the pids whose read timed out."""
        read = each_within(PROC_S, lambda pid: procfs.read_process(pid, self.node), mains)
        unread = mains.keys() - read.keys()
        views = {pid: view for pid, view in read.items() if view}
        return views | {pid: KernelView(Process(pid, self.node, threads=(mains[pid],))) for pid in unread}, unread

    def _add_outside_view(self, process: Process, gave_no_answer: bool) -> None:
        procfs.add_handlers(process)
        if gave_no_answer and process.pid in self.probes.pages:
            process.probe = "silent"

    def _add_exit_view(self, process: Process, groups: dict[str, Group]) -> None:
        """If a living process's Python has ended, add for how long, and the collectives that it had queued by then."""
        page = self.probes.pages.get(process.pid)
        if page and process.main and (ended := page.notes.get("ended")):
            process.exiting, process.main.native_call = True, NativeCall("exit", time.time() - ended)
            if not (told := self.probes.groups_at_exit(process.pid)).get("past"):
                apply_groups(process, told, groups)
            for thread in process.threads:
                thread.native = thread is not process.main

    def _gaps(self, unread: Iterable[int], views: Iterable[KernelView]) -> tuple[str, ...]:
        gaps = [f"/proc/{pid} did not answer within {PROC_S:g} s." for pid in unread]
        if any(view.syscalls_denied for view in views):
            gaps.append("Some system calls could not be read from /proc, so waits in those processes prove nothing.")
        gaps += notes.failures([*self.probes.pages.values(), *self.probes.departed])
        return (*gaps, *self._source.gaps.values())

    def sources(self, snapshots: Sequence[Snapshot]) -> dict[str, Source]:
        frames = (frame for snapshot in snapshots for p in snapshot.processes for s in _stacks(p) for frame in s)
        found = {frame.key: line.source for frame, line in self._source.read(frames).items()}
        return found | (self._branches.sources(snapshots[-1].processes) if self._explains else {})

    def _add_ways(self, processes: dict[int, Process], inspections: dict[int, Message | None], thorough: bool) -> None:
        pages = {page.pid: page for page in self.probes.departed} | self.probes.pages
        runs = {pid: page.notes.get("runs") for pid, page in pages.items() if pid in processes}
        runs |= {pid: told["runs"] for pid, told in inspections.items() if told and told["runs"]}
        ended = (process for process in processes.values() if process.exit)
        self._explains = thorough or any(process.rank is not None or runs.get(process.pid) for process in ended)
        for pid, told in runs.items():
            if told and self._explains:
                self._branches.add_ways(processes[pid], told)

    def _survey(self, pids: list[int], closely: set[int], thorough: bool) -> dict[int, Message | None]:
        base: wire.Request = {"ask": "survey", "modules": FRAMEWORK_MODULES, "thorough": thorough}
        surveys = _usable(self.probes.ask(dict.fromkeys(pids, base), ANSWER_S))
        ranks = [pid for pid in closely if (survey := surveys.get(pid)) and survey["distributed"]]
        request: wire.Request = {**base, "recorder": True, "frames": thorough}
        again = _usable(self.probes.ask(dict.fromkeys(ranks, request), SLOW_ANSWER_S))
        return surveys | {pid: survey for pid, survey in again.items() if survey}

    def _inspect(self, surveys: dict[int, Message], thorough: bool) -> dict[int, Message | None]:
        frames = {
            pid: {frame for stack in answers.stacks_in(survey) for frame in stack} for pid, survey in surveys.items()
        }
        lines = self._source.read(frame for own in frames.values() for frame in own)
        requests: dict[int, wire.Request] = {
            pid: {
                "ask": "inspect",
                "search_s": SLOW_ANSWER_S / 2,
                "sites": {(frame.file, frame.line): lines[frame].site for frame in frames[pid] if frame in lines},
                "reach": _worth_searching(pid, survey, thorough),
                "callbacks": thorough,
                "runs": thorough and not any(map(runs_worker, answers.stacks_in(survey))),
            }
            for pid, survey in surveys.items()
        }
        return _usable(self.probes.ask(requests, SLOW_ANSWER_S))

    def _borrow_syscalls(self, views: dict[int, KernelView]) -> None:
        requests: dict[int, wire.Request] = {
            pid: {"ask": "syscalls"} for pid, view in views.items() if view.syscalls_denied
        }
        for pid, answer in _usable(self.probes.ask(requests, ANSWER_S)).items():
            if answer:
                _add_syscalls(views[pid], answer)

    def _add_notes(self, process: Process, survey: Message | None) -> None:
        page = self.probes.pages.get(process.pid)
        if page:
            page.refresh()
            notes.apply_notes(process, survey["notes"] if survey else page.notes, page.counters)
            process.threads = tuple(t for t in process.threads if t.tid != page.counters[wire.HELPER_TID])

    def _describe_descriptors(self, processes: dict[int, Process]) -> None:
        sockets.describe(list(processes.values()))
        blocked: dict[int, wire.Request] = {}
        for pid, process in processes.items():
            own = process.descriptors or {}
            for descriptor in own.values():
                descriptor.outside = descriptor.channel in self._outside
            calls = [thread.syscall for thread in process.threads if thread.syscall]
            if fds := [fd for call in calls for fd in call.fds if fd in own and own[fd].kind in ("tcp", "unix")]:
                blocked[pid] = {"ask": "socket_timeouts", "fds": fds}
        told = _usable(
            self.probes.ask({p: r for p, r in blocked.items() if processes[p].probe == "answered"}, ANSWER_S)
        )
        for pid, request in blocked.items():
            timed = set((told.get(pid) or {"timed": request["fds"]})["timed"])
            for thread in processes[pid].threads:
                if thread.syscall and timed.intersection(thread.syscall.fds):
                    thread.syscall.timed = None

    def _add_family(self, processes: dict[int, Process], surveys: dict[int, Message]) -> None:
        """Add the job's exited processes to `processes`, and fill in exit codes, ranks and where each was started."""
        pages = {page.pid: page for page in self.probes.departed} | self.probes.pages
        for pid in pages.keys() - processes.keys():
            if pages[pid].gone_at:
                processes[pid] = notes.departed_process(pages[pid], self.node)
        for parent, page in pages.items():
            for told in (surveys[parent]["notes"] if parent in surveys else page.notes).get("exits", ()):
                child = processes.setdefault(told["pid"], Process(told["pid"], self.node, parent, exit=Exit()))
                if child.exit:
                    child.exit, child.origin = (
                        msgspec.convert(told["exit"], Exit),
                        msgspec.convert(told["origin"], Stack),
                    )
        for survey in surveys.values():
            for pid in survey["children"].keys() & processes.keys():
                processes[pid].origin = msgspec.convert(survey["children"][pid], Stack)
        for pid, process in processes.items():
            if _may_have_an_unseen_alarm(process, surveys.get(process.parent or 0)):
                process.alarm = process.alarm or None
            if process.exit:
                process.exit.code = self.exits.get(pid, process.exit.code)
                if pid in pages:
                    notes.add_last_position(process, pages[pid])
                    notes.add_last_words(process.exit, pages[pid].read_dump())
                    process.memberships = histories_in(pages[pid].last_answer or self.probes.groups_at_exit(pid))
        unprobed = [pid for pid, process in processes.items() if pid not in pages and not process.exit]
        variables = each_within(PROC_S, procfs.launch_variables, unprobed)
        variables |= {pid: pages[pid].notes.get("environment", {}) for pid in processes if pid in pages}
        assign_ranks(processes, variables)


def _usable(replies: dict[int, Message | None]) -> dict[int, Message | None]:
    stop_if_cancelled()
    return {pid: None if reply is None or "failed" in reply else reply for pid, reply in replies.items()}


def _worth_searching(pid: int, survey: Message, thorough: bool) -> dict[int, bool]:
    """Return the idents of a process's threads whose variables should be searched for locks and queues.

    Each maps to True if a shallow search is enough. `survey` is the process's own list of its threads and stacks.
    """
    trains = survey["steps"] or "rank" in survey["notes"] or survey["notes"].get("parent") == os.getpid()
    wanted = {}
    for thread, stack in zip(survey["threads"], answers.stacks_in(survey), strict=True):
        role = role_on(stack)
        if thread["tid"] == pid and (trains or runs_worker(stack)):
            if thorough and role is None:  # it is taken to reach everything, and is read only for signs of a watchdog
                wanted[thread["ident"]] = True
        elif role is None or (thorough and role is Role.TRACKER):
            wanted[thread["ident"]] = role is not None
    return wanted


def _may_have_an_unseen_alarm(process: Process, parent_survey: Message | None) -> bool:
    """Return whether a process without hangdog's probe may have a SIGALRM time-out, as Python and Perl often do.

    No file in /proc shows an alarm. Other programs are guessed to have none, which is one reason why a wait on them
    never proves a hang.
    """
    if process.probe != "absent" or parent_survey is None:
        return False
    return process.pid in parent_survey["prepared_children"] or process.name.startswith(("python", "perl"))


def _stacks(process: Process) -> Iterator[tuple[Frame, ...]]:
    yield process.origin
    for thread in process.threads:
        yield from (thread.stack, thread.origin, *thread.tasks, *thread.visited)
    for past in process.ended_threads + (process.fork.threads if process.fork else ()):
        yield from (past.stack, past.origin)
    yield from (error.stack for error in process.errors)
    yield from (remedy.stack for remedy in process.remedies)
    for loader in process.progress.loaders if process.progress else ():
        yield from (loader.created, loader.iterated)
    yield from (operation.stack for membership in process.memberships for operation in membership.pending)
    if process.exit:
        yield from (process.exit.stack, process.exit.called_at)


def _add_syscalls(view: KernelView, answer: Message) -> None:
    texts = {tid: text.decode() for tid, text in answer.get("syscalls", {}).items() if text}
    view.add_syscalls(texts.get, lambda tid, _: answer.get("time_left", {}).get(tid, 0.0))
