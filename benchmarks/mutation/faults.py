"""The kinds of fault. Each gives the ways to plant it at a place, with their weights."""

from dataclasses import dataclass

from . import triggers

RAISES = (
    'raise ValueError("value out of range")',
    'raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")',
    'raise OSError(5, "Input/output error")',
    'raise FloatingPointError("overflow")',
)
HANDLERS = (
    "except Exception:\n    pass",
    'except Exception as error:\n    print(f"skipping: {error}")',
    "except Exception:\n    traceback.print_exc()",
    'except Exception:\n    logging.getLogger(__name__).exception("failed, continuing")',
    "except Exception as error:\n    warnings.warn(repr(error))",
)
# A call that never returns, and what it needs at the top of the module.
WAITS = (
    ("COMMANDS.get()", "COMMANDS = queue.Queue()"),
    ("REPLIES.get()", "REPLIES = multiprocessing.Queue()"),
    ("UPLOADED.wait()", "UPLOADED = threading.Event()"),
    ("SCORES.result()", "SCORES = concurrent.futures.Future()"),
    (
        'with STATS_LOCK:\n    count_event("checks")',
        "STATS = {}\nSTATS_LOCK = threading.Lock()\n\n\n"
        "def count_event(name):\n    with STATS_LOCK:\n        STATS[name] = STATS.get(name, 0) + 1",
    ),
    ('while not os.path.exists("out/synced"):\n    time.sleep(0.5)', ""),
    ('TRACKER.sendall(b"status")\nTRACKER.recv(1024)', "TRACKER, TRACKER_SERVER = socket.socketpair()"),
    ('subprocess.run(["sort", "-o", "index.txt"], check=True)', ""),
    ('input("Continue? [y/n] ")', ""),
)
EXITING = 0.05  # against the other ways to leave, since it is possible everywhere


@dataclass(frozen=True)
class Insertion:
    """Lines that go before a line of the program, and take its lines up to `last` one level in."""

    line: int
    column: int
    text: str
    last: int = 0


@dataclass(frozen=True)
class Edit:
    insertions: tuple[Insertion, ...]  # in the order of the file
    rank: int | None = None  # the one that the fault strikes, where that is one
    setup: tuple[str, ...] = ()


def before(statement, text, last=0):
    line = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    return Insertion(line, statement.col_offset, text, last)


def guarded(condition, text):
    return "\n    ".join([f"if {condition}:", *text.split("\n")])


def on_one_rank(place):
    def plant(chance):
        condition = triggers.one_rank(place.site, chance)
        return Edit((before(place.statement, f"if {condition}:", place.statement.end_lineno),))

    if len(place.site.visits) > 1:
        yield place.weight_of_skipping([place.statement]), plant


def skipped_once(place):
    def plant(chance):
        trigger = triggers.once(place.site, chance)
        guard = before(place.statement, f"if {trigger.unless}:", place.statement.end_lineno)
        return Edit((guard,), trigger.rank, (trigger.setup,))

    yield place.weight_of_skipping([place.statement]), plant


def swallowed(place):
    """The `try` holds the statement, its block or its whole function."""

    def around(held):
        def plant(chance):
            trigger, first, last = triggers.once(place.site, chance), held[0], held[-1].end_lineno
            failure = before(place.statement, guarded(trigger.when, chance.choice(RAISES)))
            handler = Insertion(last + 1, first.col_offset, chance.choice(HANDLERS))
            return Edit((before(first, "try:", last), failure, handler), trigger.rank, (trigger.setup,))

        return plant

    yield place.weight_of_skipping([place.statement]), around([place.statement])
    if place.block is not place.function.body:
        yield place.weight_of_skipping(place.block[place.block.index(place.statement) :]), around(place.block)
    yield place.weight_of_returning / 2, around(place.function.body)


def left_early(place):
    def by(way):
        return lambda chance: _once_before(place, chance, way)

    yield place.weight_of_returning, by("return")
    yield EXITING, by("sys.exit(0)")
    if place.loop:
        yield place.weight(place.loop.lineno, place.loop.end_lineno), by("break")
        yield place.weight(place.statement.lineno, place.loop.end_lineno), by("continue")


def blocked(place):
    yield 1, lambda chance: _once_before(place, chance, *chance.choice(WAITS))


def _once_before(place, chance, text, setup=""):
    trigger = triggers.once(place.site, chance)
    return Edit((before(place.statement, guarded(trigger.when, text)),), trigger.rank, (trigger.setup, setup))


FAULTS = {
    "one-rank": on_one_rank,
    "skipped-once": skipped_once,
    "swallowed": swallowed,
    "left-early": left_early,
    "blocked": blocked,
}
