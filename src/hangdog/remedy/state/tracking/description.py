"""Describes a training by what it is: its call site, arguments, first hyperparameters, seed, model and data.

Each fact has a name that the user may be shown, a grade that says what a change of it means, and a digest of its value.
Nothing of the job's is called: a dataset is known by the tensors, arrays and lists that it holds.

Holes: a setting that reaches none of these, as a loss's weight from a file; data that is only read in `__getitem__`.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import hashlib
import linecache
import os
import re
import sys
import weakref
from collections.abc import Iterable, Mapping
from itertools import islice
from types import FrameType, FunctionType
from typing import Any

import torch

from ....probe import hooks, variables, wire
from ....probe.objects import is_a
from ..store import records
from ..store.records import Facts
from ..tensors import samples
from . import training_end

# The grades, from the most telling to the least.
TRIAL = "trial"  # it says which of a job's trainings this is
ESSENTIAL = "essential"  # with another value, the training would learn something else
INCIDENTAL = "incidental"  # the same command may give another, as with a seed that is drawn
VARIABLE = "variable"  # of the environment, and named in the job's source
HINT = "hint"  # it only tells apart trainings that are otherwise alike
GRADES = (TRIAL, ESSENTIAL, INCIDENTAL, VARIABLE, HINT)

SEED, DATA = "the seed", "the data"
ARGUMENT, ENVIRONMENT, LOOP = "the argument ", "the variable ", "the loop's "  # These begin the names of facts.
LARGEST_CHOSEN_SEED = 10**8  # A larger one is taken to come from a clock or a random draw.
SAMPLED, DEEPEST, MOST_SORTED = 16, 5, 200_000


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{pattern})(?![a-z])", re.I)


# The names of options and variables decide their grades.
_IGNORED = _words(
    r"port|addr|address|dist.url|init.method|host|hostname|(?:local|node|global|group|role|machine).rank|^rank$|rdzv|gpu"
    r"|devices?|verbose|pid|tmpdir|ssh|term|tty|shlvl|pwd|oldpwd|pythonpath|attempt|^_$"
    r"|hangdog|torchelastic|slurm(?!_array_task)d?|pbs|lsb|pmix?|ompi|nccl|gloo"
)
_PROGRESS = _words(
    "resume|restore|continue|load|ckpt|checkpoints?|start|workers|log|logging|save|cache|tmp|wandb|report"
)
_OUTPUT = _words("out|output|outdir|logdir|run|exp|experiment|job|tag|^name|^id|(?:work|results?|root).?dir")
_TIME_OR_PORT = re.compile(
    r"(?<!\d)(?:20\d\d[-_./]?[01]\d[-_./]?[0-3]\d(?:[-_T/. ]?\d\d(?:[-_:.]?\d+)*)?|1[6-9]\d{8,}(?:\.\d+)?"
    r"|\d\d[-:]\d\d[-:]\d\d|(?<=:)\d{4,5})(?!\d)"
)
_SERIAL = re.compile(r"(?<=tmp)[.\w]{8,11}|[0-9a-f-]{8,}|\d{3,}")
_OPTION, _OVERRIDE = re.compile(r"--[A-Za-z][\w.-]{0,40}|-[A-Za-z]"), re.compile(r"\+*[\w.]{1,60}")
_SCRATCH = re.compile("cache|buf|state")  # the attributes of a dataset that hold no samples
_SCHEDULE_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "base_lrs")

first_settings: weakref.WeakKeyDictionary[Any, list[dict[str, Any]]] = weakref.WeakKeyDictionary()  # of each group
_unseeded: int | None = None


def install() -> None:
    """Note the seed and each optimizer's settings before the job, or a checkpoint that it loads, can change them."""
    global _unseeded
    _unseeded = torch.initial_seed()
    hooks.observe(torch.optim.Optimizer, "add_param_group", after=_group_added)


def _group_added(_: None, optimizer: Any, *_rest: object) -> None:
    settings = {key: value for key, value in optimizer.param_groups[-1].items() if _is_plain(value)}
    first_settings.setdefault(optimizer, []).append(settings)


def fact(grade: str, value: Any) -> list[str]:
    """Return a fact of this grade about a value, which cannot be read back from it."""
    return [grade, hashlib.sha256(_summary(value).encode(errors="replace")).hexdigest()[:12]]


def of_command() -> Facts:
    """Return the facts of this process's script, arguments, working folder and environment."""
    frames, secrets = list(training_end.job_frames()), wire.secret_values(os.environ)
    source = "".join(line for frame in _own(frames) for line in linecache.getlines(frame.f_code.co_filename))
    facts = {"the script": fact(TRIAL, os.path.basename(sys.argv[0] if sys.argv else ""))}
    facts.update(of_settings(_arguments(sys.argv[1:]), ARGUMENT))
    if run := records.this_run():  # A project may be moved together with its states.
        facts["the working folder"] = fact(INCIDENTAL, _SERIAL.sub("", _steady(os.path.relpath(".", run.root))))
    for name, value in os.environ.items():
        if value and value not in secrets and not _IGNORED.search(name):
            is_named = f'"{name}"' in source or f"'{name}'" in source
            grade = VARIABLE if is_named and not (_PROGRESS.search(name) or _OUTPUT.search(name)) else HINT
            facts[f"{ENVIRONMENT}`{name}`"] = fact(grade, _steady(value))
    return facts


def of_call() -> Facts:
    """Return the facts of the call that is being made: its place, and the loops and arguments on the way to it."""
    frames = list(training_end.job_frames())
    own = _own(frames)
    facts = {"the place in the script": fact(TRIAL, str([frame.f_code.co_name for frame in own]))}
    facts["the line"] = fact(HINT, str([frame.f_lineno for frame in own]))
    for frame in frames:
        code, values = frame.f_code, {**frame.f_globals, **variables.of_frame(frame)}
        for name, is_counter in hooks.attempt(_loop_variables, frame) or ():
            grade = TRIAL if frame in own and not is_counter else HINT
            if name in values and (name in ("_", "rank") or not _IGNORED.search(name)):
                facts.setdefault(f"{LOOP}`{name}`", fact(grade, _steady(_summary(values[name]))))
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if frame in own else ():
            fields = _fields(value := values.get(name))
            given = {f"{name}.{key}": each for key, each in fields.items()} if fields else {name: value}
            facts.update({key: [HINT, digest] for key, (_, digest) in of_settings(given, f"{code.co_name}'s ").items()})
    return facts


def of_settings(settings: Mapping[str, Any], prefix: str = "the setting ") -> Facts:
    """Return the facts of options or settings with plain values. Their names say how much a change of each means."""
    facts = {}
    for name, value in settings.items():
        text = _steady(_summary(value)) if _is_plain(value) and not _IGNORED.search(name) else None
        if text is None or wire.secret_values({name: "x" * wire.SHORTEST_SECRET}):
            continue
        if _PROGRESS.search(name):
            facts[f"{prefix}`{name}`"] = fact(HINT, text)
        elif _OUTPUT.search(name):
            facts[f"{prefix}`{name}`"] = fact(INCIDENTAL, _SERIAL.sub("", text))
        else:
            facts[f"{prefix}`{name}`"] = fact(ESSENTIAL, text)
    return facts


def of_objects(optimizers: Mapping[str, Any], schedulers: list[Any], modules: list[Any], loaders: list[Any]) -> Facts:
    """Return the facts of a training's objects, with its seed. The optimizers are given by name."""
    facts = {}
    for name, optimizer in optimizers.items():
        for index, settings in enumerate(first_settings.get(optimizer, ())):
            facts.update({setting_name(name, index, key): fact_of_setting(each) for key, each in settings.items()})
    # A job that has loaded its own checkpoint may have worked out its schedule and its seed from that one's step.
    if not any(each.state for each in optimizers.values()):
        for index, held in enumerate(each for each in map(vars, schedulers) if each.get("last_epoch", 0) <= 0):
            for key, value in held.items():
                if _is_plain(value) and not key.startswith("_") and key not in _SCHEDULE_PROGRESS:
                    facts[schedule_name(index, key)] = fact_of_setting(value)
        if (seed := torch.initial_seed()) != _unseeded and seed <= LARGEST_CHOSEN_SEED:
            facts[SEED] = fact(INCIDENTAL, seed)
    if modules:
        layers = [vars(each) for module in modules for each in module.modules() if hasattr(each, "__constants__")]
        numbers = [value for layer in layers for value in layer.values() if type(value) is float]
        facts["a setting of the model, such as its dropout"] = fact(ESSENTIAL, repr(numbers))
    if loaders:
        bases = [
            getattr(getattr(each, "__dict__", {}).get("base_dataloader", each), "__dict__", {}) for each in loaders
        ]
        facts["the batch size"] = fact(ESSENTIAL, [each.get("batch_size") for each in bases])
        facts[DATA] = fact(ESSENTIAL, [each.get("dataset") for each in bases])
    return facts


def fact_of_setting(value: Any) -> list[str]:
    return fact(ESSENTIAL, value)


def schedule_name(scheduler: int, key: str) -> str:
    return f"`{key}` of scheduler {scheduler + 1}"


def setting_name(optimizer: str, group: int, key: str) -> str:
    return f"`{key}` of `{optimizer}`" + (f" in group {group}" if group else "")


def _own(frames: list[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if "-packages/" not in frame.f_code.co_filename]


def _arguments(words: Iterable[str]) -> dict[str, Any]:
    """Return a command's arguments by option, in the forms `--lr 1`, `--lr=1` and `lr=1`. Others are numbered."""
    found: dict[str, list[str]] = {}
    values = None
    for word in words:
        name, equals, value = word.partition("=")
        if _OPTION.fullmatch(name) or (value.strip("=") and _OVERRIDE.fullmatch(name)):  # Base64 ends with "=".
            values = found.setdefault(name, [])
            values += [value] if equals else []
            values = None if equals else values
        elif values is None:
            found[str(1 + len(list(filter(str.isdigit, found))))] = [word]
        else:
            values.append(word)
    return found


def _loop_variables(frame: FrameType) -> list[tuple[str, bool]]:
    """Return the variables of the `for` loops around a frame's line, each with whether `enumerate` counts in it."""
    tree, found = ast.parse("".join(linecache.getlines(frame.f_code.co_filename))), []
    for node in ast.walk(tree):
        first, last = getattr(node, "lineno", 0), getattr(node, "end_lineno", 0)
        if frame.f_code.co_firstlineno <= first <= frame.f_lineno <= last:
            for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
                names = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
                counts = ast.unparse(loop.iter).startswith("enumerate(")
                found += [(name, counts and name == names[0]) for name in names]
    return found


def _steady(text: str) -> str:
    """Return a text without the times, ports and scheduler's job number in it, which differ between attempts."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return _TIME_OR_PORT.sub("", text.replace(job, "") if len(job) > 3 else text)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= SAMPLED and all(map(_is_plain, value))
    return isinstance(value, (bool, int, float, str, os.PathLike, type(None)))


def _fields(value: Any) -> dict[str, Any]:
    """Return the entries of a dict, or the fields of a dataclass or a namespace. Return none of anything else."""
    if type(value) is dict:
        return {str(key): each for key, each in value.items()}
    is_record = dataclasses.is_dataclass(type(value)) or type(value).__name__.endswith("Namespace")
    return dict(getattr(value, "__dict__", {})) if is_record else {}


def _summary(value: Any, depth: int = DEEPEST, is_data: bool = False) -> str:
    """Return a text that is the same for equal values in any process. Of a large one it holds a sample."""
    if isinstance(value, (str, os.PathLike)):
        return os.path.basename(value) if is_data else str(value)  # Data may be staged in another folder each time.
    if isinstance(value, (bool, int, float, range, type(None))) or is_a(value, "numpy", "generic"):
        return str(value)
    if isinstance(value, (type, FunctionType)):
        return value.__name__
    parts: Iterable[Any] = ()
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {samples.take([value])[0].tolist() if samples.can_sample(value) else ''}"
    if is_a(value, "numpy", "ndarray"):
        parts = [value.size, *value.flat[:: value.size // SAMPLED + 1]]
    elif is_data and type(value) in (list, tuple) and len(value) > SAMPLED and _is_plain(value[0]):
        # These are files or indices, which may be listed or shuffled in another order each time.
        ordered = sorted(_summary(each, 1, is_data) for each in value) if len(value) <= MOST_SORTED else []
        parts = [len(value), hashlib.sha256("".join(ordered).encode(errors="replace")).hexdigest()]
    elif type(value) in (list, tuple):
        parts = [len(value), *value[:: len(value) // SAMPLED + 1]]
    elif is_a(value, "datasets.arrow_dataset", "Dataset"):
        table = vars(value)["_data"]
        with contextlib.suppress(Exception):
            parts = [len(table), *table.slice(0, 2).to_pydict().values()]
    elif type(value) is dict:
        parts = islice(value.values(), SAMPLED)
    elif isinstance(value, torch.utils.data.Dataset) or _is_bulk(value):
        held = getattr(value, "__dict__", {})
        parts, is_data = [each for key, each in held.items() if _is_bulk(each) and not _SCRATCH.search(key)], True
    else:
        parts = _fields(value).values()
    inner = (_summary(each, depth - 1, is_data) for each in parts) if depth else ()
    return f"{type(value).__name__}({', '.join(inner)})"


def _is_bulk(value: Any) -> bool:
    """Return whether an attribute of a dataset holds its samples, and is no mere setting, count or time."""
    return not isinstance(value, (str, bytes, torch.nn.Module)) and hasattr(type(value), "__getitem__")
