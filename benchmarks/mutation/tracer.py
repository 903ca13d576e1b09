"""Runs a script, and notes each statement that its functions execute in visits.jsonl: tracer.py SCRIPT"""

import ast
import builtins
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
)
COLLECTIVES = "init_process_group all_reduce all_gather all_gather_single broadcast reduce gather barrier send recv"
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


def note(**fields):
    os.write(OUTPUT, (json.dumps(fields) + "\n").encode())


def on_call(frame, event, argument):
    code = frame.f_code
    if event == "c_call" and argument.__name__ == "release" and code.co_filename == SCRIPT:
        note(line=frame.f_lineno, beneath="handover")
    if event != "call" or code.co_name not in NAMES:
        return
    kind = next((names.get(code.co_name) for end, names in CALLS.items() if code.co_filename.endswith(end)), None)
    if kind == "handover" and frame.f_back.f_code.co_filename != SCRIPT:
        return  # a library's own threads are its own business
    while kind and (frame := frame.f_back):
        if frame.f_code.co_filename == SCRIPT:
            note(line=frame.f_lineno, beneath=kind)


def spells_the_rank(expression, frame):
    try:
        value = eval(expression, frame.f_globals, frame.f_locals)
    except (NameError, AttributeError, ValueError, RuntimeError):
        return False
    return type(value) is int and value == RANK


def measures(variables):
    """The value of one expression for each tensor, as a script might test it."""
    for name, value in variables.items():
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and value.numel():
            if value.dim() == 0:
                yield f"{name}.item()", value.item()
            elif value.is_floating_point():
                yield f"{name}.abs().max()", value.detach().abs().max().item()


def visit(line):
    frame = sys._getframe(1)
    sys.setprofile(None)
    spellings = [each for each in RANK_SPELLINGS if spells_the_rank(each, frame)]
    variables = frame.f_locals
    note(line=line, rank=RANK, pid=os.getpid(), ranks=spellings, names=[*variables], values=dict(measures(variables)))
    sys.setprofile(on_call)


def instrumented(source):
    """The module with a call of `visit` before each statement of its functions."""
    tree = ast.parse(source)
    inside = {node for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) for node in ast.walk(each)}
    for node in inside:
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                setattr(node, field, [each for statement in block for each in (visit_of(statement), statement)])
    return tree


def visit_of(statement):
    call = ast.parse(f"_visit({statement.lineno})").body[0]
    return ast.increment_lineno(call, statement.lineno - 1)


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    SCRIPT = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(SCRIPT)
    builtins._visit = visit
    threading.setprofile(on_call)
    tracer, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"].__file__ = SCRIPT
    with open(SCRIPT) as file:
        exec(compile(instrumented(file.read()), SCRIPT, "exec"), vars(sys.modules["__main__"]))
