"""What the probe and the supervisor agree on. Both sides import this module.

Each process has two files in the probe folder, named by its pid:

- the page: counters that the process updates through a memory map, then its notes, then what faulthandler prints;
- a datagram socket on which it answers requests.

Notes, requests and answers are plain data in marshal format, which needs no import inside the job.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

VERSION = 1
MARSHAL_VERSION = 4

PACKAGE = "/_hangdog/"  # in the path of each of our frames inside the job
SUPERVISOR = "supervisor"  # a socket that exists for as long as somebody is watching
REMEDIES = "remedies"  # a file with the names of those that were asked for
RUN_BEGAN = "began"  # a file with the supervisor's start time, which tells this run's checkpoints from others
PAGE, SOCKET = ".page", ".socket"

# The only variables that the probe notes: each launcher's rank and world size, the most telling first.
RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))
RESTART_VARIABLES = ("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT")
LAUNCH_VARIABLES = [name for pair in (*RANK_VARIABLES, RESTART_VARIABLES) for name in pair]

CHUNK = 60_000  # an answer comes in datagrams of this size, and a shorter one ends it

# The page starts with 64-bit counters.
STEPS, BATCHES, MARKS, HELPER_TID, NOTES_REVISION, SAVES, DUMP_FD = range(7)
LOST = -1  # as DUMP_FD: the job has closed it, and any request makes the probe open another. 0: there is none
FIRST_LOADER = 8
LOADERS = 16
LOADER_SLOTS = 10
SERVED, STATE, LAST_STEP, FIRST_STEP, PASSES, SERVED_BEFORE, TOTAL_BEFORE, TRAINED, STARTUP_US, BEGUN = range(10)
SPARE_LOADER = FIRST_LOADER + LOADERS * LOADER_SLOTS  # for an iterator whose loader we never saw
COUNTER_BYTES = 4096
DUMP_OFFSET = 1 << 20  # the notes must end before it

ACTIVE, EXHAUSTED, LEFT = range(3)
MOST_STEPS_PER_BATCH = 8  # a loader that is read more rarely than this only samples validation data

UNCOUNTED = -1  # for how often a line has run: at least once
COUNTS_WRAP_FROM, COUNT_PERIOD = 4083, 4095  # a count from the first of these on is known only modulo the second


def trains(steps: int, batches: int) -> bool:
    """Return whether a pass that saw so many optimizer steps over so many batches was a training pass."""
    return 0 < steps <= MOST_STEPS_PER_BATCH * batches


_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "PASSWD", "APIKEY", "CREDENTIAL", "CREDENTIALS", "SIGNATURE", "WEBHOOK")
_SECRET_PARTS = (*(f"{word}_" for word in _SECRET_WORDS), "_KEY_", "_PASS_", "_PWD_", "HANGDOG_NOTIFY_")
SHORTEST_SECRET = 8


def secret_values(settings: Mapping[str, str]) -> list[str]:
    """Return the values of those variables or options whose names say that they are secret, the longest first."""
    names = {name: name.upper().replace("-", "_") + "_" for name in settings}
    values = [settings[name] for name, words in names.items() if any(part in words for part in _SECRET_PARTS)]
    return sorted((value for value in values if len(value) >= SHORTEST_SECRET), key=len, reverse=True)
