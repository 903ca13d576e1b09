"""What the probe and the supervisor agree on. Both sides import this module.

Each process has two files in the probe folder, named by its pid:

- the page: counters that the process updates through a memory map, then its notes, then what faulthandler prints;
- a datagram socket on which it answers requests.

Notes, requests and answers are plain data in marshal format, which needs no import inside the job.
"""

from __future__ import annotations

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any, Literal, TypedDict

    from typing_extensions import Required

    _OfTheProbe = Literal["mend", "survey", "inspect", "syscalls", "socket_timeouts", "listen", "gpus", "native_call"]
    _OfSampling = Literal["calls", "sample", "runs"]
    _OfPlugins = Literal["cell", "end_test", "ray_store"]
    _OfRemedies = Literal["heal", "hold", "release", "save", "save_frozen", "export"]
    RequestName = Literal[_OfTheProbe, _OfSampling, _OfPlugins, _OfRemedies]

    class Request(TypedDict, total=False):
        """A request from the supervisor to a process of the job. Each comment names the requests that take the key."""

        ask: Required[RequestName]
        modules: Sequence[str]  # survey: say which of these are imported
        thorough: bool  # survey
        recorder: bool  # survey: add the Flight Recorder
        frames: bool  # survey: with each operation's stack
        sites: dict[tuple[str, int], Any]  # inspect: what each line of source could be waiting on
        reach: dict[int, bool]  # inspect: the threads to search, by ident
        search_s: float  # inspect
        callbacks: bool  # inspect
        runs: bool  # inspect: add how often each line has run
        threads: dict[int, dict[str, Any]]  # calls: by ident, where each thread is and what its line reads
        fds: list[int]  # socket_timeouts
        name: str  # cell
        put: dict[bytes, bytes]  # ray_store
        get: bytes  # ray_store
        ticket: bytes  # heal: the same while the supervisor asks how that work is going
        waits: list[tuple[Any, Any, bool]]  # heal: each fetch's workers and batch, and whether it is stuck
        never_moving: list[int]  # heal
        suspended: list[int]  # heal
        final: bool  # release
        parked: bool  # release
        folder: str  # save, save_frozen, export
        rank: int  # save: under which it reports, since processes with no process group have none of their own
        update: int  # save
        moving: bool  # save

    class Notes(TypedDict, total=False):
        """The facts, such as its rank and exceptions, that a process writes to a file for the supervisor to read."""

        version: int
        revision: int
        failures: dict[str, tuple[int, str]]  # of the probe's own parts: how often, and why
        script: str
        parent: int
        multiprocessing: bool
        environment: dict[str, int]  # its launch variables
        fork: dict[str, Any]  # what the parent's other threads were doing
        exits: list[dict[str, Any]]  # of its children
        errors: list[dict[str, Any]]
        ended: float
        code: int
        runs: dict[str, dict[int, int]]  # how often each line had run at the end
        exit_call: tuple[int, Any]  # a rank's steps and stack at its last call of `sys.exit`
        # Training
        has_torch: bool
        rank: int
        world_size: int
        joining: Any  # the stack of a call of `init_process_group` that has not returned
        left_groups: bool  # it has destroyed them, and not over an exception
        join: bool  # it has entered torch's Join
        trained: dict[str, Any]  # the fields of the model's `Training`
        newer_torch: str
        trainers: list[int]  # the threads that take optimizer steps
        loaders: list[dict[str, Any]]
        ready_ns: int  # when a loader's worker had started up
        phase: str | None
        patience_s: float | None
        # Plugins
        restless: bool  # its waits spin or wake all the time
        runner: dict[str, Any]  # what it is to Ray
        ray_store: str  # the address of Ray's key-value store
        ray_job: str  # the key by which a driver's workers find their agent
        main_file: str | None
        cells: bool  # it runs notebook cells
        has_pytest: bool
        pytest: bool  # it has begun a test
        # Remedies
        remedies: list[dict[str, Any]]
        said: list[tuple[str, bool]]  # lines for the user, and whether each is the same on every node
        training: dict[str, Any]
        trainings: dict[Any, bool]  # whether each has run to its end
        armed: bool  # it will wait for a save before it exits
        held: str | None  # why it is waiting for one now
        ending: str | None
        handles_term: bool  # our handler comes first, so `ending` shows whether it has run
        started_by_shell: bool
        state_bytes: tuple[int, int]  # its share of what a save writes first, and of the frozen weights
        resumed_at: int
        resumes: list[dict[str, Any]]  # each has the fields of the status's `Resume`
        drill: int  # it has taken the step of `--drill`, and waits to be saved
        halted: str  # why the job must be ended at once, with nothing saved
        checkpoint_step: int
        queued_at_save: tuple[int, int]  # its steps at the latest save, and how many of them its GPU had not taken

else:  # importing `typing` would slow the start of every process
    Request = Notes = dict

VERSION = 1
MARSHAL_VERSION = 4

PACKAGE = "/_hangdog/"  # in the path of each of our frames inside the job
SUPERVISOR = "supervisor"  # a socket that exists for as long as somebody is watching
REMEDIES = "remedies"  # a file with the names of those that were asked for
RUN_BEGAN = "began"  # a file with the supervisor's start time, which tells this run's checkpoints from others
WRITERS = "writers"  # a file with the pids of the ranks that are saving, touched while they do
PAGE, SOCKET = ".page", ".socket"
RECORDER = ".recorder"  # a rank's groups and Flight Recorder, as they were when its Python ended

# The only variables that the probe notes: each launcher's rank and world size, the most telling first.
RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))
RESTART_VARIABLES = ("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT")
SPAWN_INDEX = "spawn index"  # is noted beside them, for a process that `mp.spawn` has started
LAUNCH_VARIABLES = [name for pair in (*RANK_VARIABLES, RESTART_VARIABLES) for name in pair]

CHUNK = 60_000  # an answer comes in datagrams of this size, and a shorter one ends it

# The page starts with 64-bit counters.
STEPS, BATCHES, MARKS, HELPER_TID, NOTES_REVISION, SAVES, DUMP_FD, PARAMETER_GROUPS = range(8)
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
SHORT_PERIOD = 52  # any other negative count is, without its sign, known only modulo this
COUNTS_WRAP_FROM, COUNT_PERIOD = 4083, 4095  # a count from the first of these on is known only modulo the second


def encode(data: Any) -> bytes:
    """Return plain data marshalled in a format that every supported Python reads."""
    return marshal.dumps(data, MARSHAL_VERSION)


def trains(steps: int, batches: int) -> bool:
    """Return whether an epoch with this many optimizer steps and batches was training, rather than validation."""
    return 0 < steps <= MOST_STEPS_PER_BATCH * batches


_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "PASSWD", "APIKEY", "CREDENTIAL", "CREDENTIALS", "SIGNATURE", "WEBHOOK")
_SECRET_PARTS = (*(f"{word}_" for word in _SECRET_WORDS), "_KEY_", "_PASS_", "_PWD_", "HANGDOG_NOTIFY_")
SHORTEST_SECRET = 8


def secret_values(settings: Mapping[str, str]) -> list[str]:
    """Return the values of those variables or options whose names say that they are secret, the longest first."""
    names = {name: name.upper().replace("-", "_") + "_" for name in settings}
    values = [settings[name] for name, words in names.items() if any(part in words for part in _SECRET_PARTS)]
    return sorted((value for value in values if len(value) >= SHORTEST_SECRET), key=len, reverse=True)
