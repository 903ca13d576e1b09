"""What the tests of jobs on several nodes share."""

from pathlib import Path

TRAIN = Path(__file__).parent.parent / "cluster" / "train.py"
# A stall that cannot be proved, in a group that times out after 30 s.
PROMPT_ON_RANK_1 = """
    import datetime, os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=30))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        if step == 5 and dist.get_rank() == 1:
            input()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""


def line_of(fault):
    return next(n for n, line in enumerate(TRAIN.read_text().splitlines(), 1) if line.endswith(f"# {fault}"))


def blamed(report):
    """The verdict, cause, ranks and hosts of the first finding."""
    finding = report["findings"][0]
    return (
        report["verdict"],
        finding["cause"],
        finding["ranks"],
        sorted({each["host"] for each in finding["processes"]}),
    )


def actions(report):
    return [(action["kind"], action["done"]) for action in report["actions"]]
