"""Reports and evidence made by hand, for the tests of the outputs."""

from hangdog.model.base import Frame, Quote, Source
from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import Evidence, Series, Snapshot
from hangdog.model.gpus import Gpu
from hangdog.model.processes import Process
from hangdog.model.ranks import name_ranks
from hangdog.model.report import (
    Action,
    Divergence,
    Finding,
    Link,
    Location,
    MergedStack,
    Position,
    ProcessRef,
    Report,
    Route,
)

HOSTILE = (
    "\x1b]0;title\x07\x1b[2J[bold red]x[/] </svg></pre><script>window.ran=1</script><img src=x onerror='window.ran=1'>"
    '"{{ 7*7 }}" ``` | [link](http://127.0.0.1/) <!channel> @everyone &amp; \\ \r\n# heading\u202e'
)
GATHER = Location("/src/train.py", 32, "one_epoch", "dist.all_gather(losses, loss)")
BACKWARD = Location("/src/train.py", 27, "one_epoch", "loss.backward()")
MAIN = Location("/src/train.py", 58, "main", "one_epoch(model, loader)")
TORCH = "/venv/lib/python3.11/site-packages/torch"


def uneven(world=3):
    others = name_ranks(range(1, world))
    finding = Finding(
        "uneven-data",
        f"Rank 0 left the training loop after 45 batches; {others} went on to batch 46.",
        ranks=[0],
        processes=[ProcessRef("node0", 4711, 0)],
        locations=[GATHER, Location("/src/data.py", 12, "build", "DataLoader(shards)", "this loader ran out")],
        evidence=["The loader of rank 0 has 45 batches; the others have 48."],
        fix="Give every rank the same number of batches, or wrap the loop in `model.join()`.",
        chain=[Link(others, "rank 0", "all_reduce #97"), Link("rank 0", others, "all_gather #97", "cycle")],
    )
    gather = Location(f"{TORCH}/distributed/distributed_c10d.py", 4120, "all_gather", "work.wait()")
    engine = Location(f"{TORCH}/autograd/graph.py", 882, "_engine_run_backward", "return engine.run_backward(")
    return Report(
        1,
        "hung",
        [finding],
        quiet_s=3.2,
        step=45,
        positions=[
            Position("rank 0", "all_gather #97", [0], GATHER, culprit=True),
            Position(others, "all_reduce #97", list(range(1, world)), BACKWARD),
        ],
        stacks=[
            MergedStack("rank 0", 1, "all_gather #97", [gather, GATHER, MAIN]),
            MergedStack(others, world - 1, "all_reduce #97", [engine, BACKWARD, MAIN]),
        ],
    )


def filled(text, many=1):
    """A report with `text` in every field that the job has a say in, and `many` items in every list."""
    at = Location(text, 1, text, text, text)
    chain = [
        Link(f"{text}{n}", f"{text}{(n + 1) % many}", text, "cycle" if n == many - 1 else None) for n in range(many)
    ]
    processes = [ProcessRef(text, n, n) for n in range(many)]
    finding = Finding("lock-cycle", text, list(range(many)), processes, [at] * many, [text] * many, text, chain)
    finding.quotes = [Quote(text, 7, text)] * many
    finding.diverged_at = Divergence(text, 2, text, text, routes=(Route(text, text),) * many, depends_on=(text,) * many)
    return Report(
        1,
        "hung",
        [finding, *[Finding("unknown", text, fix=text)] * many],
        positions=[Position(text, text, [n], at, text, text) for n in range(many)],
        stacks=[MergedStack(text, 1, text, [at])] * many,
        assumptions=[text] * many,
        unseen=[text] * many,
        actions=[Action("heal", False, text)] * many,
    )


def uneven_evidence(world=3, text=""):
    """Goes with `uneven`. `text` is added to every name."""

    def membership(rank):
        names = {95: "broadcast", 96: "all_reduce"}
        done = tuple(Operation(seq, name, f"float32[1024]{text}") for seq, name in names.items())
        at = BACKWARD if rank else GATHER
        name, sizes = ("all_reduce", "float32[1024]") if rank else ("all_gather", "float32[1]")
        stack = (
            Frame(f"{TORCH}/distributed/distributed_c10d.py", 9, name),
            Frame(at.file + text, at.line, at.function),
        )
        return Membership("0", 97, (Operation(97, name + text, sizes, stack=stack),), done)

    def series(metric, place, value, **owner):
        points = tuple((1.8e9 + 5 * tick, value(tick)) for tick in (range(20) if world < 100 else (0, 15, 19)))
        return Series(metric, points, f"node{place // 8}{text}", **owner)

    ranks = range(world)
    history = [series("steps", r, lambda t: min(t * 3, 45), rank=r, pid=r) for r in ranks]
    history += [series("batches", r, lambda t, r=r: min(t * 3, 46 if r else 45), rank=r, pid=r) for r in ranks]
    history += [series("rss", r, lambda t, r=r: 2e9 + min(t, 15) * (2e7 + r % 7 * 4e6), rank=r, pid=r) for r in ranks]
    history += [
        series("gpu-power", r, lambda t, r=r: 610 + (t + r) * 7 % 40 if t < 16 else 120, gpu=f"G{r}") for r in ranks
    ]
    processes = tuple(
        Process(r, f"node{r // 8}{text}", rank=r, memberships=(membership(r),), gpus=(f"G{r}",)) for r in ranks
    )
    gpus = tuple(Gpu(f"G{r}", f"node{r // 8}{text}", r % 8) for r in ranks)
    snapshot = Snapshot(1.8e9 + 95, processes, {"0": Group(tuple(ranks), f"default{text}", "nccl")}, gpus)
    sources = {f"{at.file}{text}:{at.line}": Source(at.code + text) for at in (GATHER, BACKWARD)}
    return Evidence(1, "run", (snapshot,), sources=sources, history=tuple(history), quiet_s=20)
