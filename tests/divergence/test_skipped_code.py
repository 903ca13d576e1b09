"""Scripts in which one rank raises. The line marked `# first` must lead the locations, also without counters."""

import pytest

from hangdog.diagnose import diagnose
from hangdog.model.processes import Exit
from tests.divergence.ranks import hang_of, marked
from tests.support.pythons import python

RAISING = {
    "a name that is bound on one rank": """
        def build(rank):
            if rank == 0:  # first
                def update():
                    dist.all_reduce()
            return update
        build(dist.get_rank())()
        """,
    "a method that returns nothing for some batches": """
        class Task:
            def __call__(self, batch):
                if batch.size():  # first
                    return batch, batch
        loss, report = Task()(Tensor(1 - dist.get_rank()))
        dist.all_reduce()
        """,
    "an early return from a call that the other rank is still in": """
        import os
        def prepare(state, path):
            if not os.path.exists(path):  # first
                return
            dist.barrier()
            vars(state).update(ready=True)
        class State: pass
        state = State()
        prepare(state, ["/", "/missing"][dist.get_rank()])
        State.__getattribute__(state, "ready")
        """,
    "an attribute that is set on one rank, and read in a test of several lines": """
        class Trainer:
            def __init__(self, rank, dataset):
                if rank == 0:  # first
                    self.is_ready = True
                if dataset.size():
                    dataset = Tensor(0)
                if (
                    dataset
                    and self.is_ready
                ):
                    dist.all_reduce()
        Trainer(dist.get_rank(), Tensor(1))
        """,
    "a handler that makes its function return nothing": """
        def gather(batch):
            try:
                return [1 / batch.size()]
            except ZeroDivisionError:  # first
                pass
        for each in gather(Tensor(1 - dist.get_rank())):
            dist.all_reduce()
        """,
    "a test around the call that the other rank is still in": """
        class Engine:
            output = None
        def step():
            dist.all_reduce()
            return 1
        def report(engine):
            return vars(engine).get("output") + 1
        def run(engine):
            if dist.get_rank() == 0:  # first
                engine.__dict__.update(output=step())
            return engine
        engine = Engine()
        for handler in (run, report):
            handler(engine)
        """,
    "an exception that tells of nothing left undone": """
        def parse(batch):
            text = "7"
            if batch.size():
                text = "seven"
            return int(text)  # first
        parse(Tensor(dist.get_rank()))
        dist.all_reduce()
        """,
}


@pytest.mark.parametrize("folder", ["checkout", "site-packages/app"])
@pytest.mark.parametrize("name", RAISING)
def test_the_line_to_change_comes_first(name, folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    finding = diagnose(hang_of(tmp_path / folder, RAISING[name], python("3.10"))).findings[0]
    assert (finding.cause, finding.ranks) == ("rank-exception", [1])
    assert [finding.locations[0].line] == marked(RAISING[name], "first")
    assert "raised here" in [each.note for each in finding.locations[:2]]


def test_the_branch_that_feeds_the_failing_line_is_read_in_a_file_with_hundreds(tmp_path):
    others = "".join(f"if dist.get_rank() == {number}:\n    dist.barrier()\n" for number in range(2, 250))
    source = others + "if dist.get_rank() == 0:  # first\n    scale = 1\ndist.all_reduce(scale)"
    finding = diagnose(hang_of(tmp_path, source, python("3.10"))).findings[0]
    assert [finding.locations[0].line] == marked(source, "first")


def test_a_rank_that_is_known_to_have_crashed_comes_before_one_that_only_disappeared(tmp_path):
    evidence = hang_of(tmp_path, "dist.barrier()\nif dist.get_rank():\n    dist.barrier()")
    evidence.exit_status = 1
    for process, ending in zip(evidence.snapshots[-1].processes, (Exit(None, 1), Exit(-11, 2)), strict=True):
        process.exit, process.threads = ending, ()
    assert diagnose(evidence).findings[0].ranks == [1]


def test_no_branch_is_offered_for_a_fault_that_is_not_in_the_code(tmp_path):
    source = """
        def train(batch):
            if batch.size():
                batch = Tensor(0)
            (dist.all_reduce, dist.barrier)[dist.get_rank()](batch)
        train(Tensor(1))
        """
    evidence = hang_of(tmp_path, source)
    stopped = evidence.snapshots[-1].processes[1]
    stopped.main.state, stopped.memberships = "T", ()
    finding = diagnose(evidence).findings[0]
    assert finding.cause == "process-stopped"
    assert 3 not in [each.line for each in finding.locations]
