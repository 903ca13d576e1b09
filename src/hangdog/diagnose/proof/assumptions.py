"""What a verdict can take for granted. Whenever a thread is ruled out as a releaser, one of these says why."""

from enum import Enum, IntEnum

from ...model.report import Assumed


class Basis(IntEnum):
    """What an assumption rests on, from the weakest up."""

    NOTHING = 0  # it was not seen: good enough to look for a cause with, and for no verdict
    NOT_YET = 1  # only a thorough look finds it out, so a forecast may count on it
    SEARCH = 2  # a search or a measurement that can err: the hang is only likely
    FACT = 3


class Assumption(Enum):
    OWNER = Basis.FACT, "A lock that a `with` block holds, an RLock and a join are released only by their owner."
    LIBRARY_THREAD = Basis.FACT, "The idle and housekeeping threads of known libraries release nobody."
    TRACKER = Basis.FACT, "A tracker's or a progress bar's thread releases only what it is seen to lead to."
    PARKED_THREAD = Basis.FACT, "A native thread that sleeps with no time-out runs only what another hands it."
    READ_IN_FULL = (
        Basis.FACT,
        "A side thread whose code was read in full joins no collective and ends no process unless that code says so.",
    )
    NO_WATCHDOG = Basis.FACT, "Ranks, loader workers and launchers do not end one another unless their code says so."
    NO_OUTSIDER = Basis.FACT, "Nobody outside the job signals it, or has one of its pipes, sockets or semaphores."
    OPENMP = Basis.FACT, "Only the threads of its own pool wake a thread that waits in OpenMP."
    LOADER = Basis.FACT, "A loader gets a batch only from the worker that owes it, and an idle worker has lost it."
    ONE_STREAM = Basis.FACT, "A thread that waits for its GPU waits for its rank's oldest unfinished operation."
    LEAVING = Basis.FACT, "A rank that is destroying its default group issues no more collectives."

    OUT_OF_REACH = (
        Basis.SEARCH,
        "A live thread cannot release this wait, since a search found nothing that leads from it to the object.",
    )
    PARTLY_READ = (
        Basis.SEARCH,
        "A live thread joins no collective and ends no process, though not all that it runs could be read.",
    )
    HELPERS_LIVE = Basis.SEARCH, "No live thread brings about the end of a helper process that the job waits for."
    NATIVE_THREAD = Basis.SEARCH, "An unknown native thread releases nothing and ends no process."
    HANDLERS = Basis.SEARCH, "The job's signal handlers cannot release this wait, since a search found no way to it."
    READ_FROM_STACK = Basis.SEARCH, "With no Flight Recorder, each rank's collective was read from its stack."
    ONLY_SPINS = Basis.SEARCH, "A GPU that is fully busy at low power, and moves no memory, only waits for its peers."
    IN_LAUNCH = Basis.SEARCH, "A thread that has stayed in one native call while its GPU spins is waiting for that GPU."
    IN_MPI = Basis.SEARCH, "A collective in MPI does not end while a member has not begun it, or has begun another."
    TASKS = Basis.SEARCH, "A task's result comes only when it ends, and nobody outside the job cancels it or its actor."
    UNEQUAL = Basis.SEARCH, "An operation never ends once a peer has answered it with one of another size."

    NOT_SEARCHED = Basis.NOT_YET, "A live thread runs no callback that could release this wait."
    UNSEEN_RECORDS = Basis.NOTHING, "A rank whose records were not seen is not in the collective."
    UNSEEN_SIGNALS = Basis.NOTHING, "No alarm or signal handler ends this wait."

    def __init__(self, basis: Basis, text: str) -> None:
        self.basis, self.text = basis, text

    def for_report(self) -> Assumed:
        return Assumed(self.name.lower().replace("_", "-"), self.basis < Basis.FACT, self.text)
