"""Guesses what a thread could still do, so that a heartbeat does not count as a producer for every queue.

Python can get at anything from anywhere, so no answer here is certain, and no proof rests on one. Following every
reference is useless: through its globals, any function leads to the whole process. So the search follows references as
the thread's code could, the nearest first:

- It starts from the variables of the thread's frames, and reads the code of each frame and function that it meets.
- An attribute of a module, or of one of the job's own objects, is followed once some code that was read names it.
- An object that a library holds, or whose class extends a library's, is opened whole: the library may call any of it.
- If the job's code builds names at run time, all that was left shut is opened.

The standard library, torch, numpy and psutil are not read, since they cannot name the job's objects.

To touch an object in a forked child copies its page, so there the search stays within a few hundred objects and opens
no large container. It is plain Python, so the job's threads take their turns with the GIL meanwhile.
"""

from __future__ import annotations

import _weakref
import gc
import sys
import time
from itertools import islice

from .. import page
from ..objects import LOCKS, BuiltinFunction, attribute, descriptor, is_a
from . import bytecode, ownership
from .ownership import OWN, UNREAD, scope_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import CodeType
    from typing import Any

    from ..subjects import Frames

MOST_OBJECTS = 20_000
NEAREST = 4000  # objects, for a thread that leads to the whole job
NEAREST_AFTER_FORK = 300
MOST_CPU_S = 0.2
MOST_ITEMS = 200  # of one container
MOST_ITEMS_AFTER_FORK = 16


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_Function = type(_words)
_Module = type(sys)
_Code = type(_words.__code__)
_DESCRIPTORS = [type(vars(_Function)[name]) for name in ("__code__", "__globals__")]  # they lead only to their class
_ATOMS = frozenset((int, float, str, bytes, bool, complex, type(None), _Code, type(sys._getframe()), *_DESCRIPTORS))
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset)
_FRAME_OF = {"generator": "gi_frame", "coroutine": "cr_frame", "async_generator": "ag_frame"}
# They keep arguments for a function of the job's, and call nothing on them.
_CARRIERS = _words("method cell partial Thread Timer _WorkItem Process ForkProcess SpawnProcess ForkServerProcess")
# They run only for code that names the class.
_CONSTRUCTORS = _words("__init__ __new__ __post_init__ __init_subclass__")
_PLAIN_BASES = _words("object ABC Generic Protocol")
# What the libraries that are not read call on an object that they are given, besides its special methods.
_PROTOCOLS = _words("forward write writelines flush read readline readinto close put put_nowait send set_result")

_ROLES = (
    ("threading", "Condition", "waitable"),
    ("_queue", "SimpleQueue", "waitable"),
    ("select", "epoll", "waitable"),
    ("_multiprocessing", "SemLock", "semaphore"),
    ("torch._C._distributed_c10d", "ProcessGroup", "group"),
    ("tqdm.std", "tqdm", "bar"),
    ("_io", "FileIO", "channel"),
    ("_socket", "socket", "channel"),
    ("multiprocessing.connection", "Connection", "channel"),
)
# Any use of one of these may be a collective. A torch future runs callbacks that are out of sight.
_COMMUNICATING = (
    ("torch._C", "Future"),
    ("torch.distributed.tensor", "DTensor"),
    ("torch.distributed.fsdp", "FSDPModule"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("torch.nn.parallel", "DistributedDataParallel"),
)
_RAW_IO = _words("read write readv writev close closerange fdopen dup2 flock lockf fcntl sendfile splice")
_ENDS = _words(
    "_exit execv execve execl execle execlp execlpe execvp execvpe kill killpg alarm setitimer interrupt_main "
    "pthread_kill raise_signal pidfd_send_signal PyThreadState_SetAsyncExc _abort_process_group"
)
_ENDS_IN_OWN_CODE = _ENDS | _words("terminate send_signal abort dump_traceback_later")
_UNLOCKS = _words("release release_lock __exit__")
_OPENS = _words("open recv_fds recv_handle recvmsg rebuild_connection recv Semaphore")  # `recv` unpickles descriptors
_DIFFERENTIATES = _words("backward autograd")  # the hooks on a graph issue collectives, and are out of sight
_ENDING_COMMANDS = _words("kill pkill killall scancel scontrol qdel bkill kubectl")
_RELEASES = _words(
    "put put_nowait get_nowait task_done set notify notify_all release abort reset set_result set_exception cancel "
    "send sendall send_bytes shutdown"
)
_BUILDS_NAMES = _words("getattr vars __dict__ __getattribute__ methodcaller attrgetter getmembers")
_FINDS_MODULES = _words("import_module __import__")
_FINDS_ANYTHING = _words("get_objects get_referrers f_locals f_globals")
_PICKLERS = _words("pickle cloudpickle dill marshal")
_SILENT = ("get_", "is_", "_")  # get_rank, is_initialized, torch's own excepthook: these talk to nobody
_GROUP_METHODS = _words("allreduce allgather alltoall barrier broadcast gather recv reduce scatter send")


def releasing_calls(code: CodeType) -> frozenset[str]:
    """Return the names in this code of methods that can wake a waiting thread, such as `put`, `set` or `release`."""
    named = _RELEASES.intersection(code.co_names)
    return named and named - bytecode.globals_read(code)


class _Search:
    def __init__(self, nearby_only: bool = False) -> None:
        self.is_forked = "fork" in page.notes
        self.nearby_only = nearby_only
        self.most_objects = NEAREST_AFTER_FORK if self.is_forked else NEAREST if nearby_only else MOST_OBJECTS
        self.modules: list[dict[str, Any]] = []  # of libraries, which are looked into by name and never listed
        self.calls: set[str] = set()
        self.seen: dict[tuple[int, bool], Any] = {}
        self.pending: list[tuple[Any, bool]] = []  # each with whether a library holds it
        self.names: set[str] = set(_PROTOCOLS)
        self.opened: set[int] = set()
        self.unnamed: dict[str, list[Any]] = {}  # attributes that no code has named yet
        self.shut: list[Any] = []  # those of them that are the job's own
        self.kinds: dict[type, tuple[str, bool]] = {}
        self.objects: set[int] = set()
        self.fds = {1, 2}  # anything may print
        self.semaphores: set[int] = set()
        self.flags: set[str] = set()
        self.ran_out = False
        self.deadline = time.thread_time() + MOST_CPU_S

    def push(self, values: Iterable[Any], handed: bool = False) -> None:
        self.pending += [(value, handed) for value in values if type(value) not in _ATOMS]

    def run(self) -> None:
        """Visit the queued objects and those that they refer to, until none is left or a size or time limit is met."""
        for value, handed in self.pending:  # it grows meanwhile
            if len(self.seen) >= self.most_objects or time.thread_time() > self.deadline:
                self.ran_out = True
                break
            if (id(value), handed) not in self.seen and (id(value), True) not in self.seen:
                self.seen[id(value), handed] = value
                self.visit(value, handed)
        self.pending = []

    def read(self, code: CodeType, scope: dict[str, Any]) -> None:
        owner = ownership.of_code(code, scope)
        if owner == UNREAD:
            return
        names = code.co_names
        self.push(scope[name] for name in names if name in scope)
        self.learn(names)
        self.learn([each for each in code.co_consts if type(each) is str and each.isidentifier()])
        for name in bytecode.imports(code):
            self.follow_import(name, scope, required=owner == OWN)
        self.flag_if("communicates", _DIFFERENTIATES, names)
        if owner == OWN:
            self.judge_own(code, scope)
        else:
            self.flag_if("interrupts", _ENDS, names)
            self.flag_if("builds names", _BUILDS_NAMES, () if self.nearby_only else names)
        for inner in code.co_consts:
            if type(inner) is _Code:
                self.read(inner, scope)

    def flag_if(self, flag: str, telling: Iterable[str], names: Iterable[str]) -> None:
        if not frozenset(telling).isdisjoint(names):
            self.flags.add(flag)

    def judge_own(self, code: CodeType, scope: dict[str, Any]) -> None:
        names, read = code.co_names, bytecode.globals_read(code)
        constants = [each for group in code.co_consts for each in (group if type(group) is tuple else (group,))]
        commands = [word for each in constants if type(each) is str for word in each.split()[:1]]
        self.flag_if("own interrupts", _ENDS_IN_OWN_CODE, names)
        self.flag_if("own interrupts", _ENDING_COMMANDS, commands)
        self.flag_if("interrupts", ("destroy_process_group",), names)
        self.flag_if("opens", _OPENS, names)
        self.flag_if("communicates", ("_c10d_functional", "c10d"), names)
        self.flag_if("unlocks", _UNLOCKS, names)
        self.calls |= releasing_calls(code)
        self.flag_if("builds names", _BUILDS_NAMES | _FINDS_MODULES, names)
        self.flag_if("opaque", _FINDS_ANYTHING, names)
        self.flag_if("opaque", ("eval", "exec"), read)
        if not _PICKLERS.isdisjoint(names):  # what it loads may be any function
            self.flag_if("opaque", ("load", "loads", "Unpickler"), names)
        if "globals" in read:
            self.flags.add("builds names")
            self.open(scope, own=True)
        if not _FINDS_MODULES.isdisjoint(names):
            self.open_own_modules()

    def follow_import(self, name: str, scope: dict[str, Any], required: bool) -> None:
        package = str(scope.get("__package__") or "").split(".")
        above = [".".join(package[:depth]) for depth in range(1, len(package) + 1)]
        candidates = [name, *(f"{each}.{name}".rstrip(".") for each in above)]
        found = [sys.modules[each] for each in candidates if each in sys.modules]
        top = name.partition(".")[0]
        self.push([*found, sys.modules.get(top)])
        if required and not found and top not in getattr(sys, "stdlib_module_names", ()):
            self.flags.add("opaque")

    def learn(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                self.push(self.unnamed.pop(name, ()))
                self.push(scope.get(name) for scope in self.modules)

    def open(self, scope: Any, own: bool, cls: type | None = None) -> None:
        """Queue a namespace's values whose names occur in the code read so far, and keep the rest until theirs do."""
        key = id(scope if cls is None else cls)
        if key in self.opened:
            return
        self.opened.add(key)
        for name, value in list(islice(scope.items(), MOST_OBJECTS)):
            if type(value) in _ATOMS or type(name) is not str:
                continue
            special = name.startswith("__") and name.endswith("__")
            if name in self.names or (special and cls is not None and name not in _CONSTRUCTORS):
                self.pending.append((value, False))
            elif not special:
                self.unnamed.setdefault(name, []).append(value)
                if own:
                    self.shut.append(value)

    def open_own_modules(self) -> None:
        for scope in () if self.is_forked else ownership.own_modules():
            self.open(scope, own=True)

    def module(self, scope: dict[str, Any]) -> None:
        if ownership.of_scope(scope) == OWN:
            self.open(scope, own=True)
            self.push([scope.get("__getattr__")])
        elif id(scope) not in self.opened:
            self.opened.add(id(scope))
            self.modules.append(scope)
            self.push(scope.get(name) for name in list(self.names) if not name.startswith("__"))

    def visit(self, value: Any, handed: bool) -> None:
        kind = type(value)
        container = next((each for each in _containers() if issubclass(kind, each)), None)
        if value is sys.modules:
            self.open_own_modules()
        elif container and container.__len__(value) > (MOST_ITEMS_AFTER_FORK if self.is_forked else MOST_ITEMS):
            items = dict.values(value) if container is dict else container.__iter__(value)
            some = list(islice(items, 1 if self.is_forked else MOST_ITEMS))
            self.push(some, handed)
            if some and not _is_data(some[0]):
                self.flags.add("opaque")  # The items that are not searched may be the ones that matter.
        elif kind in _CONTAINERS:
            self.push(gc.get_referents(value), handed)
        elif kind is _Function:
            self.function(value)
        elif issubclass(kind, _Module):
            self.module(scope_of(value))
        elif issubclass(kind, type):
            self.open_class(value, whole=True)
            self.push(vars(cls).get(name) for cls in value.__mro__ for name in _CONSTRUCTORS)
        elif kind is BuiltinFunction:
            self.builtin(value, handed)
        elif kind.__name__ in _FRAME_OF and kind.__module__ == "builtins":
            self.suspended(value)
        else:
            self.instance(value, handed)

    def function(self, function: Any) -> None:
        module, name = str(function.__module__), function.__name__
        if module.startswith("torch.distributed") and not name.startswith(_SILENT):
            self.flags.add("communicates")
        if name in _ENDS_IN_OWN_CODE and ownership.of_function(function) == UNREAD:
            self.flags.add("interrupts")  # handed over, as in Timer(20, child.kill)
        if module.startswith("asyncio") and name == "_sighandler_noop":
            self.flags.add("raw io")  # the signal itself writes to the loop's socket
        self.read(function.__code__, function.__globals__)
        self.push([function.__closure__, function.__defaults__, function.__kwdefaults__, *vars(function).values()])

    def builtin(self, function: Any, handed: bool) -> None:
        owner, name = function.__self__, function.__name__
        if type(owner) is not _Module:
            self.push([owner])
            if name in _UNLOCKS and not handed:  # every Condition keeps its lock's
                self.flags.add("unlocks")
        elif owner.__name__ in ("posix", "fcntl", "_signal", "_thread"):
            self.flag_if("raw io", _RAW_IO, [name])
            self.flag_if("interrupts", _ENDS_IN_OWN_CODE, [name])

    def suspended(self, generator: Any) -> None:
        frame = getattr(generator, _FRAME_OF[type(generator).__name__])
        if frame is not None:
            held = gc.get_referents(generator if sys.version_info >= (3, 11) else frame)
            scopes = (id(frame.f_globals), id(frame.f_builtins))
            self.frame(frame, [value for value in held if id(value) not in scopes])

    def frame(self, frame: Any, values: Iterable[Any]) -> None:
        self.read(frame.f_code, frame.f_globals)
        self.learn(frame.f_code.co_names)
        self.push(values, handed=ownership.of_code(frame.f_code, frame.f_globals) != OWN)

    def open_class(self, kind: type, whole: bool) -> None:
        for cls in kind.__mro__:
            owner = ownership.of_class(cls)
            if whole and owner == OWN:
                self.push(vars(cls).values())
            elif owner != UNREAD:
                self.open(vars(cls), own=owner == OWN, cls=cls)

    def instance(self, value: Any, handed: bool) -> None:
        kind = type(value)
        if kind not in self.kinds:
            role = next((role for module, name, role in _ROLES if is_a(value, module, name)), "")
            self.kinds[kind] = (role, all(map(_is_plain, kind.__mro__)))
            self.open_class(kind, whole=not self.kinds[kind][1])
        role, plain = self.kinds[kind]
        if role == "bar" and self.nearby_only:  # a thread that redraws a bar never advances what it wraps
            self.seen[id(attribute(value, "iterable")), True] = None
        self.note(value, role)
        if not handed and any(is_a(value, module, name) for module, name in _COMMUNICATING):
            self.flags.add("communicates")
        if plain and not handed:
            self.open(scope_of(value), own=True)
        else:
            if plain:
                self.open_class(kind, whole=True)
            held = [each for each in gc.get_referents(value) if each is not kind]
            self.push(held, handed=kind.__name__ not in _CARRIERS)
        if issubclass(kind, _weakref.ReferenceType):
            self.push([_weakref.ReferenceType.__call__(value)], handed)
        for reference in _weakref.getweakrefs(value):
            self.finalizer(reference)

    def note(self, value: Any, role: str) -> None:
        if role == "waitable" or issubclass(type(value), LOCKS):
            self.objects.add(id(value))
        elif role == "semaphore":
            self.semaphores.add(value.handle)
        elif role == "channel" and (fd := descriptor(value)) is not None:
            self.fds.add(fd)
        elif role == "group":
            self.flags.add(role)
        elif type(value) in (_weakref.ProxyType, _weakref.CallableProxyType):
            self.flags.add("opaque")  # it cannot be looked through without running its target's code

    def finalizer(self, reference: Any) -> None:
        """Queue a weak reference's callback to be searched, since it runs on whichever thread drops the object."""
        if issubclass(type(reference), _weakref.ReferenceType):
            callback = vars(_weakref.ReferenceType)["__callback__"].__get__(reference)
            if is_a(callback, "weakref", "finalize"):
                self.push([type(callback)._registry.get(callback)])
            elif not (type(callback) is _Function and ownership.of_function(callback) == UNREAD):
                self.push([callback])

    def result(self) -> dict[str, Any]:
        self.run()
        while self.shut and "builds names" in self.flags and not self.ran_out:
            shut, self.shut = self.shut, []
            self.push(shut)
            self.run()
        flags = self.flags
        return {
            "complete": not self.ran_out and "opaque" not in flags,
            "nearby_complete": not self.ran_out or len(self.seen) >= self.most_objects,
            "objects": list(self.objects),
            "fds": list(self.fds),
            "handles": list(self.semaphores),
            "raw_io": "raw io" in flags,
            "communicates": "communicates" in flags or ("group" in flags and not _GROUP_METHODS.isdisjoint(self.names)),
            "interrupts": "own interrupts" in flags or ("interrupts" in flags and not self.nearby_only),
            "opens": "opens" in flags,
            "unlocks": "unlocks" in flags,
            "calls": list(self.calls),
        }


def _containers() -> tuple[Any, ...]:
    return (*_CONTAINERS, attribute(sys.modules.get("_collections"), "deque") or list)


def _is_data(value: Any) -> bool:
    """Return whether an item of a large container suggests that it holds samples or metrics, and nothing to call."""
    kind = type(value)
    is_array = is_a(value, "torch", "Tensor") or kind.__module__ == "numpy"
    return (
        is_array or kind in _ATOMS or kind in _CONTAINERS or (ownership.of_class(kind) == OWN and not callable(value))
    )


def _is_plain(cls: type) -> bool:
    """Return whether a class is the user's own and has no `__slots__`, or is a trivial base such as `object`."""
    if ownership.of_class(cls) == OWN:
        return not vars(cls).get("__slots__")
    return cls.__name__ in _PLAIN_BASES


def _hooks(names: set[str]) -> list[Any]:
    """Return the objects that Python may call for any thread: its excepthook, custom stdout and logging handlers."""
    found = [attribute(sys.modules.get("threading"), "excepthook")]
    found += [stream for stream in (sys.stdout, sys.stderr) if ownership.of_class(type(stream)) == OWN]
    for reference in list(attribute(sys.modules.get("logging"), "_handlerList") or ()):
        handler = reference()
        relays = is_a(handler, "logging.handlers", "QueueHandler") or ownership.of_class(type(handler)) == OWN
        if relays or "logging" in names:
            found.append(handler)
    return found


def of_callables(callables: list[Any]) -> dict[str, Any]:
    """Return the locks, queues and files that these callables can use, and effects such as ending the process."""
    found = _Search()
    found.fds.clear()
    found.push(callables)
    return found.result()


def of_thread(frames: Frames, nearby_only: bool = False) -> dict[str, Any]:
    """Return the locks, queues and files that a thread can still use, and effects such as issuing a collective.

    `nearby_only` is for a training thread or a tracker's, which leads to the whole job. Only the nearest objects are
    searched, and only the job's own code is taken to end a process.
    """
    found = _Search(nearby_only)
    for frame, variables in frames:
        code = frame.f_code
        if code.co_name == "_bootstrap" and code.co_filename.endswith("multiprocessing/process.py"):
            found.push([variables.get("self")])
            break  # below lie the parent's frames, which a forked child never returns to
        found.frame(frame, variables.values())
    found.run()
    found.push(_hooks(found.names), handed=True)
    return found.result()
