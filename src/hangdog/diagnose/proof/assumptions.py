"""Names what a verdict can rest on without knowing it: guesses, and gaps in the evidence."""

from enum import Enum

from ...model.report import Assumed

NO_OUTSIDER = Assumed(
    "no-outsider", False, "Nobody outside the job signals it, or has one of its pipes, sockets or semaphores."
)


class Guess(Enum):
    """An unverified assumption, such as that no signal handler ends a wait. A hang that needs one is only likely."""

    ACTIVE_THREAD = "The threads that are still active neither end the wait nor end the job."
    UNSEEN_PROCESS = "The processes that could not be looked into have no timer set, and end neither wait nor job."
    HANDLERS = "The job's signal handlers, and its hooks in libraries' polling loops, do not end the wait."
    BUSY_GPU = "The work that a GPU is still doing does not end the wait."
    KERNEL_TIMERS = "No timer that the kernel keeps for a socket or a descriptor ends the wait."
    STORE_TIMEOUT = "The store's own time-out, which cannot be read, is no shorter than the new group's."
    OWN_LAUNCHER = "The job's own launcher only waits for its workers, as torchrun does."
    READ_FROM_STACK = "With no Flight Recorder, each rank's collective was read from its stack."
    ONLY_SPINS = "A GPU that is fully busy at low power, and moves no memory, only waits for its peers."
    IN_LAUNCH = "A thread that has stayed in one native call while its GPU spins is waiting for that GPU."
    IN_MPI = "A collective in MPI does not end while a member has not begun it, or has begun another."
    TASKS = "A task's result comes only when it ends, and nobody outside the job cancels it or its actor."
    UNEQUAL = "An operation never ends once a peer has answered it with one of another size or type."

    def for_report(self) -> Assumed:
        return Assumed(self.name.lower().replace("_", "-"), True, self.value)


class Gap(Enum):
    """A kind of missing data, such as unread signal handlers, that blocks proof of a hang but not naming its cause."""

    SIGNALS = "its alarms and signal handlers were not seen"
    RECORDS = "the Flight Recorder does not show how far every rank has come"
    NODE = "it is not known on which node each process runs, and so who shares its pipes"
    NOT_SEARCHED = "what an active thread could still do was not seen"  # only the second look finds that out
