"""Reads waits in a runtime such as Ray: for the results of tasks, and of an idle worker for its next task.

`ray.get` returns as soon as any one of its tasks fails, so any of them may end the wait. So may `ray.kill` or
`ray.cancel`, from anywhere in the job.
"""

from functools import cached_property

from ....libraries import ray, users
from ....model.processes import Process
from ....model.tasks import Owed, Task
from ....model.threads import Results
from ...job import Actor, JobIndex
from ..assumptions import Guess
from ..graph import Blocked, Wait
from ..releasers import WAKE, Releasers


class TaskWaits:
    def __init__(self, job: JobIndex, releasers: Releasers) -> None:
        self._job, self._releasers = job, releasers

    def read(self, actor: Actor) -> Wait | None:
        if results := actor.thread.subject(Results):
            return self._for_results(actor, results)
        if actor.process.runner and ray.awaits_a_task(actor.thread.stack):
            return self._for_work(actor)
        return None

    def _for_work(self, actor: Actor) -> Wait:
        """Return an idle Ray worker's wait for its next task. It proves no hang, as a task may be on its way."""
        busy = [each for each in self._busy if each.process is actor.process]
        drivers = [self._job.main(each) for each in self._job.drivers]
        what = "the calls that it runs" if busy else "its next call"
        return Wait("task", what, (), busy or drivers, may_move_because="a call may be on its way")

    def _for_results(self, actor: Actor, results: Results) -> Wait:
        answers = [self._who_owes(each) for each in results.owed]
        owners = list(dict.fromkeys(owner for owners, _ in answers for owner in owners))
        wait = Blocked("task", self._name(results), owners, [self._anyone], retries=True)
        wait.note_guess(Guess.TASKS)
        if results.timed:
            wait.may_move_because = "its wait has a time-out"
        elif not (results.owed and results.complete):
            wait.may_move_because = "a result may be on its way"
        else:
            wait.may_move_because = next(filter(None, (doubt for _, doubt in answers)), None)
        if wait.may_move_because:  # a task that has not begun may wait for another's result, or for its resources
            guesses = [each for each in self._busy if each is not actor and each not in owners]
            wait.possible_releasers = guesses if not answers or not all(each for each, _ in answers) else ()
        return wait

    def _who_owes(self, owed: Owed) -> tuple[list[Actor], str | None]:
        """Return the threads that must run for a Ray task to finish, and any reason why it might finish anyway."""
        job = self._job
        process, task = self._running.get(owed.task) or (job.by_actor.get(owed.actor), None)
        if process and process.probe != "answered":
            return [job.main(process)], "its actor did not say what it runs"
        if process is None or process.runner is None or not process.runner.tasks:
            return [], "a task that it waits for has not begun"
        if process.runner.internal:
            return [], "the runtime's own actor may end the wait"
        if task and (thread := job.by_ident(process, task.thread)):
            return [thread], None
        first = next(each for each in job.actors(process) if each.is_first)
        if (
            task is None
            and first.thread.ident
            and all(each.thread == first.thread.ident for each in process.runner.tasks)
        ):
            return [first], None  # only an actor that runs one call at a time runs it there
        return [each for each in self._busy if each.process is process], "its actor runs several calls at once"

    def _name(self, results: Results) -> str:
        names = dict.fromkeys(
            self._running[each.task][1].name if each.task in self._running else each.name for each in results.owed
        )
        known = [name for name in names if name]
        if not known:
            return "the result of a task"
        return known[0] + (f" and {len(results.owed) - 1} more" if len(results.owed) > 1 else "")

    @cached_property
    def _running(self) -> dict[str, tuple[Process, Task]]:
        return {task.id: (each, task) for each in self._job.runners if each.runner for task in each.runner.tasks}

    @cached_property
    def _busy(self) -> list[Actor]:
        """The threads of Ray's workers that are running the job's own code."""
        workers = (each for each in self._job.runners if each.runner and not each.runner.driver)
        threads = (each for process in workers for each in self._job.active(process))
        return [each for each in threads if any(map(users, (each.thread.stack, *each.thread.tasks)))]

    @cached_property
    def _anyone(self) -> Wait:
        """The wait-for graph node that stands for any thread of the job calling `ray.cancel` or `ray.kill`."""
        wait = Blocked("task", "a cancellation")
        for process in self._job.runners:
            self._releasers.add(wait, (each for each in self._job.actors(process) if not each.thread.native), WAKE)
        return wait
