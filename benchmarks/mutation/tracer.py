"""Runs a script, and notes each statement that its functions execute in visits.jsonl: tracer.py SCRIPT [ARGUMENT...]

If there are packages beside the script, it notes their statements too.
"""

import ast
import builtins
import importlib.machinery
import json
import os
import sys
import threading
import types

RANK = int(os.environ.get("RANK", 0))
RANK_SPELLINGS = (
    "rank",
    "RANK",
    "args.rank",
    "args.global_rank",
    "args.process_index",
    "self.rank",
    "self.global_rank",
    "trainer.global_rank",
    "accelerator.process_index",
    "dist.get_rank()",
    "fabric.global_rank",
    "self._rank",
    "self.accelerator.process_index",
    "idist.get_rank()",
    "get_global_rank()",
)
COMPILED = {each: compile(each, "<rank>", "eval") for each in RANK_SPELLINGS}
COLLECTIVES = "init_process_group all_reduce all_gather all_gather_single broadcast reduce gather barrier send recv"
COLLECTIVES += " all_gather_into_tensor reduce_scatter_tensor"
# The end of a file's path, and its functions that count as each kind of call.
CALLS = {
    "distributed/distributed_c10d.py": dict.fromkeys([*COLLECTIVES.split(), "isend", "irecv"], "collective"),
    "parallel/distributed.py": dict.fromkeys(["__init__", "_sync_module_buffers"], "collective"),
    "_fsdp_collectives.py": {"foreach_all_gather": "collective"},
    "_functional_collectives.py": dict.fromkeys(["all_reduce", "all_gather_tensor", "all_gather_single"], "collective"),
    "autograd/__init__.py": {"backward": "collective" if "WORLD_SIZE" in os.environ else "step"},
    "optim/optimizer.py": {"wrapper": "step"},
    "data/dataloader.py": {"__next__": "loader"},
    "/queue.py": dict.fromkeys(["put", "task_done"], "handover"),
    "/threading.py": dict.fromkeys(["set", "release", "start"], "handover"),
}
NAMES = {name for functions in CALLS.values() for name in functions}
OUTPUT = os.open("visits.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
FILES = {}  # the traced files' paths from the script's folder, by their full paths
busy = threading.local()


def note(**fields):
    os.write(OUTPUT, (json.dumps(fields) + "\n").encode())


def on_call(frame, event, argument):
    code = frame.f_code
    if event == "c_call" and argument.__name__ == "release" and code.co_filename in FILES:
        note(file=FILES[code.co_filename], line=frame.f_lineno, beneath="handover")
    if event != "call" or code.co_name not in NAMES:
        return
    kind = next((names.get(code.co_name) for end, names in CALLS.items() if code.co_filename.endswith(end)), None)
    if kind == "handover" and frame.f_back.f_code.co_filename not in FILES:
        return  # a library's own threads are its own business
    while kind and (frame := frame.f_back):
        if file := FILES.get(frame.f_code.co_filename):
            note(file=file, line=frame.f_lineno, beneath=kind)


def spells_the_rank(expression, frame, variables):
    try:
        value = eval(COMPILED[expression], frame.f_globals, variables)
    except (NameError, AttributeError, ValueError, RuntimeError):
        return False
    return type(value) is int and value == RANK


def measures(variables):
    """The value of one expression for each tensor, as a script might test it."""
    for name, value in variables.items():
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and value.numel():
            if value.is_meta or not value.untyped_storage().size():
                continue
            if value.dim() == 0:
                yield f"{name}.item()", value.item()
            elif value.is_floating_point():
                yield f"{name}.abs().max()", value.detach().abs().max().item()


def visit(line):
    if vars(busy):
        return  # A spelling of the rank has called traced code.
    frame, profile = sys._getframe(1), sys.getprofile()
    sys.setprofile(None)
    where, variables = {"file": FILES[frame.f_code.co_filename], "line": line}, frame.f_locals
    if is_importing(frame):
        note(**where, importing=True)
    else:
        busy.now, profile = True, on_call
        ranks = [each for each in RANK_SPELLINGS if spells_the_rank(each, frame, variables)]
        note(**where, rank=RANK, pid=os.getpid(), ranks=ranks, names=[*variables], values=dict(measures(variables)))
        del busy.now
    sys.setprofile(profile)


def is_importing(frame):
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def instrumented(path):
    """The code of a file, with a call of `visit` before each statement of its functions."""
    FILES[path] = os.path.relpath(path, FOLDER)
    with open(path) as file:
        tree = ast.parse(file.read())
    inside = {node for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) for node in ast.walk(each)}
    for node in inside:
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                setattr(node, field, [each for statement in block for each in with_visit(statement)])
    return compile(tree, path, "exec", dont_inherit=True)


def with_visit(statement):
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return [statement]  # A docstring has to stay first.
    call = ast.parse(f"_visit({statement.lineno})").body[0]
    return [ast.increment_lineno(call, statement.lineno - 1), statement]


def get_code(loader, name, usual=importlib.machinery.SourceFileLoader.get_code):
    return instrumented(loader.path) if loader.path.startswith(FOLDER + os.sep) else usual(loader, name)


def unprofiled_import(*arguments, usual=importlib._bootstrap._find_and_load):
    profile = sys.getprofile()
    sys.setprofile(None)  # It would make an import several times slower.
    try:
        return usual(*arguments)
    finally:
        sys.setprofile(profile)


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    SCRIPT = os.path.abspath(sys.argv[0])
    sys.path[0] = FOLDER = os.path.dirname(SCRIPT)
    importlib.machinery.SourceFileLoader.get_code = get_code
    importlib._bootstrap._find_and_load = unprofiled_import
    builtins._visit = visit
    threading.setprofile(on_call)
    tracer, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"].__file__ = SCRIPT
    exec(instrumented(SCRIPT), vars(sys.modules["__main__"]))
