"""Answers questions about other people's code, from the facts in this package's module for each library.

A library is known by its package, which is what follows the import root in a file's path.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ..model.base import Frame, Stack
from ..model.causes import Cause
from ..model.processes import Error, Process
from ..model.threads import Idle, Thread
from . import (
    accelerate,
    c10d,
    cpython,
    deepspeed,
    gloo,
    jax,
    jupyter,
    launchers,
    lightning,
    megatron,
    mmengine,
    mpi,
    nccl,
    nvidia,
    openmp,
    pools,
    pytest,
    ray,
    storage,
    torch_core,
    torch_data,
    trackers,
    transformers,
)
from .base import Backend, CollectiveWrapper, Library, Meaning, Message, Role
from .base import once_per_stack as once_per_stack
from .paths import installed_path, is_standard, module_path, package_of

# One that is built on another comes before it.
_MODULES = (
    *(lightning, transformers, mmengine, accelerate, megatron, deepspeed),
    *(ray, jax, mpi, pools, pytest, jupyter),
    *(launchers, c10d, gloo, nccl, nvidia, torch_data, torch_core, trackers, storage, openmp, cpython),
)
LIBRARIES: tuple[Library, ...] = tuple(module.LIBRARY for module in _MODULES)
FRAMEWORK_MODULES = [module for library in LIBRARIES for module in library.modules]
SET_UP_NAMES = tuple(name for library in LIBRARIES for call in library.calls for name in call.set_up_by)

_COLLECTIVE_NAMES = re.compile(
    r"(?:^|\.)(?:{})$".format("|".join(each.collective_names for each in LIBRARIES if each.collective_names))
)
_PACKAGES = {package_of(package) for library in LIBRARIES for package in library.packages}
_PLUMBING = {"torch", "numpy", *(package for each in LIBRARIES if each.is_plumbing for package in each.packages)}
_UNNAMED_THREADS = [pair for library in LIBRARIES for pair in library.unnamed_threads.items()]
_ENTRY_SCRIPT = re.compile(r"/bin/[\w-]+$")


@functools.lru_cache(maxsize=4096)
def library_of(file: str) -> Library | None:
    return next((library for library in LIBRARIES if library.owns(file)), None)


@functools.lru_cache(maxsize=256)
def backend_named(name: str) -> Backend | None:
    """Return what is known of a torch.distributed backend, or None. A wait on an unknown one proves nothing."""
    return next((each for library in LIBRARIES for each in library.backends if re.search(each.names, name)), None)


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Return whether a file is the job's own, and neither Python's nor a library's."""
    if installed_path(file) or _ENTRY_SCRIPT.search(file) or library_of(file) or file.endswith(".pyx"):
        return False
    return not (is_standard(path := module_path(file)) or package_of(path) in _PACKAGES)


def is_known_by_stacks(file: str) -> bool:
    """Return whether a file is torch's, Ray's or JAX's, whose waits are known from stacks without parsing source."""
    return package_of(installed_path(file) or "") in ("torch", "ray", jax.MODULE)


@once_per_stack
def library_top(stack: Stack) -> Stack:
    """Return a stack's innermost frames, up to but not including the first frame of the user's own code."""
    return stack[: next((index for index, frame in enumerate(stack) if is_users(frame.file)), len(stack))]


@once_per_stack
def users(stack: Stack) -> Stack:
    """Return the frames of the job's own code, innermost first. With none, return the two innermost third-party frames.

    A job that has no script is an installed package: the outermost on the stack, unless that is a known library.
    """
    if own := tuple(frame for frame in stack if is_users(frame.file) and frame.file != "<string>"):
        return own
    installed = [frame for frame in stack if _is_third_party(frame.file)]
    if not installed or library_of(installed[-1].file):
        return tuple(installed[:2])
    package = package_of(module_path(installed[-1].file))
    names = (package, package.rpartition("_")[0])  # as `fairseq_cli` and `fairseq`
    return tuple(
        each for each in installed if package_of(module_path(each.file)) in names and not library_of(each.file)
    )


def _is_third_party(file: str) -> bool:
    path = installed_path(file)
    return path is not None and not is_standard(path) and package_of(path) not in _PLUMBING


def role_of(process: Process, thread: Thread) -> Role | None:
    """Return the purpose of a library's thread, such as watchdog, or None for the job's own or an unknown thread."""
    if thread.stack:
        if launchers.is_borrowed(thread.stack, process):
            return None
        role = Role.IDLE if thread.subject(Idle) else role_on(thread.stack)
        may_be_timed = thread.syscall.timed if thread.syscall else thread.state
        lingers = may_be_timed and cpython.QUEUE_FEEDER.on(thread.stack)
        return None if role is Role.IDLE and (lingers or thread.state not in ("S", "")) else role
    if thread.ident is not None:
        return None
    if process.probe == "absent" and (role := _program_role(process.name)):
        return role
    if thread.tid == process.pid:
        return Role.LAUNCHER if thread.name == launchers.AGENT_NAME and process.probe == "absent" else None
    unnamed = (role for test, role in _UNNAMED_THREADS if thread.native and test(process, thread))
    return native_role(thread.name) or next(unnamed, None)


@once_per_stack
def role_on(stack: Stack) -> Role | None:
    """Return a library thread's purpose, such as watchdog, from where its stack waits or began, or None if unknown."""
    for library in LIBRARIES:
        for waits_there, role in library.waiting_threads.items():
            if waits_there(stack):
                return role
    if any(is_users(frame.file) and frame.file != "<string>" for frame in stack) or cpython.THREAD_POOL.on(stack):
        return None
    entry = next((frame for frame in reversed(stack) if not _only_starts(frame)), None)
    known = (role for library in LIBRARIES for code, role in library.threads.items() if entry and entry in code)
    return next(known, None)


def _only_starts(frame: Frame) -> bool:
    starters = ("threading.py", "runpy.py", "<string>")
    return module_path(frame.file) in starters or _ENTRY_SCRIPT.search(frame.file) is not None


@functools.lru_cache(maxsize=1024)
def native_role(name: str) -> Role | None:
    """Return the purpose, such as watchdog, of a thread that runs no Python, from its kernel name. None if unknown."""
    return next((role for each in LIBRARIES for key, role in each.native_threads.items() if re.match(key, name)), None)


@functools.lru_cache(maxsize=1024)
def _program_role(name: str) -> Role | None:
    program = name.partition(" ")[0]
    return next((library.programs[program] for library in LIBRARIES if program in library.programs), None)


@once_per_stack
def is_in_tracker(stack: Stack) -> bool:
    """Return whether the user's code on this stack is inside a call to a logging or progress library, such as wandb."""
    codes = [code for library in LIBRARIES for code, role in library.threads.items() if role is Role.TRACKER]
    return any(code.on(library_top(stack)) for code in codes)


@once_per_stack
def call_on(stack: Stack) -> CollectiveWrapper | None:
    """Return the library function, such as `trainer.save_model()`, that hides the collective on this stack."""
    frames = {(library_of(frame.file), frame.function) for frame in library_top(stack)}
    return next((call for each in LIBRARIES for call in each.calls if (each, call.function) in frames), None)


def is_launcher(name: str, command: Sequence[str]) -> bool:
    """Return whether a process starts a job's ranks, by the kernel's name for it and the words of its command."""
    # The program and, for Python, its script or module: the same word further on is only an argument.
    words = [word.rpartition("/")[2] for word in command if not word.startswith("-")][:2]
    return name == launchers.AGENT_NAME or any(word in each.launcher_commands for each in LIBRARIES for word in words)


def is_daemon(command: str) -> bool:
    """Return whether a process is a library's service, by its command line."""
    return any(re.match(pattern, command) for each in LIBRARIES for pattern in each.daemons)


@once_per_stack
def runs_training(stack: Stack) -> bool:
    """Return whether a library has started this thread to run the user's loop."""
    return any(code.on(stack) for each in LIBRARIES for code in each.training_threads)


def runs_launcher(stack: Stack) -> bool:
    """Return whether a stack has a frame in the code of a job launcher, such as torchrun."""
    return any(part in frame.file for each in LIBRARIES for part in each.launcher_files for frame in stack)


def runs_helper(stack: Stack) -> bool:
    """Return whether a stack is a DataLoader or multiprocessing worker's, and not that of a rank from `mp.spawn`."""
    inner = tuple(takewhile(lambda frame: not torch_core.starts_rank(frame), stack))
    return cpython.is_multiprocessing(inner) or torch_data.runs_worker(inner)


@once_per_stack
def waits_on_work(stack: Stack) -> bool:
    """Return whether a stack is in a library's wait for an asynchronous collective, whose handle is hidden."""
    return any(waits_there(stack) for library in LIBRARIES for waits_there in library.work_waits)


def lone_call_fix(stack: Stack) -> str | None:
    """Return advice for when only some ranks make the collective library call on this stack, or None if unknown."""
    if (call := call_on(stack)) and call.fix:
        return call.fix
    inside = library_top(stack)
    return next((fix for each in LIBRARIES for code, fix in each.lone_call_fixes.items() if code.on(inside)), None)


def fix_if_alone(stack: Stack) -> str | None:
    """Return advice for the library call on this stack that starts "if only some ranks come to this call", or None."""
    fix = lone_call_fix(stack)
    return fix and f"if only some ranks come to this call, {fix}"


def needs_all_ranks(name: str) -> bool:
    """Return whether a dotted name in source code is a call that all ranks must make, or an option that affects one."""
    return _COLLECTIVE_NAMES.search(name) is not None


def identifying_frames(stack: Stack) -> Stack:
    """Return only the frames that identify a collective call: the innermost, the user's and known library calls."""
    kept = {*stack[:1], *users(stack)}
    codes = [torch_core.BACKWARD, *(code for library in LIBRARIES for code in library.lone_call_fixes)]
    kept.update(frame for code in codes if (frame := code.on(stack)))
    for frame in stack:
        if (library := library_of(frame.file)) and any(call.function == frame.function for call in library.calls):
            kept.add(frame)
    return tuple(frame for frame in stack if frame in kept)


def message_of(error: Error, *meanings: Meaning) -> Message | None:
    """Return the known library error pattern that matches this exception and has one of `meanings`, or None."""
    return next((each for each in _messages_in(error.text) if each.meaning in meanings), None)


@functools.lru_cache(maxsize=1024)
def _messages_in(text: str) -> list[Message]:
    return [message for library in LIBRARIES for message in library.messages if re.search(message.pattern, text)]


def phase_of(process: Process, stack: Stack) -> str | None:
    progress = process.progress
    return (progress.phase if progress else None) or phase_on(stack) or (progress.current_phase if progress else None)


@once_per_stack
def phase_on(stack: Stack) -> str | None:
    for frame in stack:
        if frame in torch_core.SAVE:
            return "checkpoint"
        library = library_of(frame.file)
        for marker, phase in library.phases.items() if library else ():
            if marker == frame.function or frame.file.endswith("/" + marker):
                return phase
    return None


def fix_for(cause: Cause, stacks: Iterable[Stack]) -> str | None:
    """Return library-specific advice for a cause of failure, from a library with a frame in `stacks`, or None."""
    in_use = {library_of(frame.file) for stack in stacks for frame in stack}
    return next((each.fixes[cause] for each in LIBRARIES if each in in_use and cause in each.fixes), None)
