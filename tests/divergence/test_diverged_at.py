"""Scripts whose ranks diverge at the line marked `# split`, under each Python."""

import ast
import random

import pytest

from hangdog.collect.source.outline import Outline
from hangdog.diagnose import diagnose
from hangdog.diagnose.divergence import compare_ranks
from hangdog.diagnose.divergence.describe import NOT_FOUND
from hangdog.diagnose.divergence.rank_groups import group_by_position
from hangdog.diagnose.job import JobIndex
from hangdog.diagnose.trim_evidence import trim_evidence
from hangdog.model.base import Frame
from tests.divergence.ranks import hang_of, marked
from tests.support.cases import recorded
from tests.support.pythons import python

COUNTING = ("3.11", "3.12", "3.13", "3.14", "3.15")

# Each has the words that its fix must hold, and can be found from the source and the histories alone.
BY_THE_SOURCE = {
    "a test on the rank, two calls up": (
        """
        def report():
            dist.all_gather()
        def evaluate():
            report()
        verbose = dist.get_rank() == 0
        dist.barrier()
        if verbose:  # split
            evaluate()
        dist.barrier()
        """,
        "make the call on every rank",
    ),
    "an early return before a call that then pairs up by accident": (
        """
        def save(rank):
            if rank != 0:  # split
                return
            dist.barrier()
        save(dist.get_rank())
        dist.barrier()
        dist.all_reduce()
        """,
        "above the `return`",
    ),
    "a flag that is set from the rank, and named like a metric": (
        """
        log_metrics = dist.get_rank() == 0
        if log_metrics:  # split
            dist.all_gather()
        dist.barrier()
        """,
        "make the call on every rank",
    ),
    "an early exit, and then a flag that is only named like a loss": (
        """
        import random
        draws = random.Random(dist.get_rank())
        def train(world_size):
            reduce_loss = world_size > 1
            for step in range(3):
                if draws.random() < 0.2:  # split
                    break
                if reduce_loss:
                    dist.all_reduce()
        train(2)
        dist.barrier()
        """,
        "draw on one rank",
    ),
    "a setting that is changed by rank only after it was tested": (
        """
        import random, types
        args = types.SimpleNamespace(resume="latest", rank=dist.get_rank())
        def share():
            if random.Random(args.rank).random() < 0.5:  # split
                return
            dist.broadcast()
        def main():
            is_latest = args.resume == "latest"
            if is_latest:
                share()
                args.resume = "path" if args.rank == 0 else None
            dist.barrier()
        main()
        """,
        "draw on one rank",
    ),
    "a draw inside a test on the rank": (
        """
        import random
        def check(rank):
            if rank == 0:
                stop = False
            else:
                if random.Random(rank).random() < 0.5:  # split
                    return
            dist.broadcast()
        check(dist.get_rank())
        dist.barrier()
        """,
        "draw on one rank",
    ),
    "a skipped call, and a test on the rank that the other has yet to come to": (
        """
        import random
        def share(rank):
            if random.Random(rank).random() < 0.5:  # split
                return
            dist.broadcast()
        def main(rank, remote):
            share(rank)
            if rank == 0 and remote:
                return
            dist.barrier()
        main(dist.get_rank(), None)
        """,
        "draw on one rank",
    ),
    "an attribute that stays None where a file is missing": (
        """
        import os
        class Best:
            def __init__(self, output):
                self.folder, folder = None, os.path.abspath(output)
                if os.path.exists(folder):
                    self.folder = folder
            def reload(self):
                if self.folder is not None:  # split
                    dist.barrier()
        Best(["/", "/missing"][len(str(9 + dist.get_rank())) - 1]).reload()
        dist.all_reduce()
        """,
        "ranks can see different files",
    ),
    "a decorator": (
        """
        def rank_zero_only(function):
            return function if dist.get_rank() == 0 else lambda: None
        @rank_zero_only  # split
        def export():
            dist.all_gather()
        export()
        dist.barrier()
        """,
        "make the call on every rank",
    ),
    "a file that one rank sees": (
        """
        import os
        def prepare(path):
            cached = os.path.exists(path)
            if not cached:  # split
                dist.broadcast()
        prepare(["/", "/missing"][dist.get_rank()])
        dist.barrier()
        """,
        "look on one rank",
    ),
    "a dictionary whose keys differ": (
        """
        def reduce(totals):
            for name, total in totals.items():  # split
                dist.all_reduce(total)
        reduce(dict.fromkeys(range(2 + dist.get_rank())))
        dist.barrier()
        """,
        "same keys in the same order",
    ),
    "a local metric that stops training": (
        """
        def validate(epoch):
            return Tensor(epoch + dist.get_rank())
        for epoch in range(5):
            dist.all_reduce()
            accuracy = validate(epoch).item()
            if accuracy > 2:  # split
                break
        dist.barrier()
        """,
        "reduce the value across the ranks",
    ),
    "a loop that runs for as long as the local data says": (
        """
        def generate(tokens):
            while not Tensor(tokens > 3).all():  # split
                dist.all_gather()
                tokens += 1
        generate(dist.get_rank())
        dist.barrier()
        """,
        "keep every rank in the loop",
    ),
    "a test of a value that is reduced only afterwards": (
        """
        def average(loss):
            mean = Tensor(loss.item())
            if mean.item() > 0:  # split
                dist.all_reduce(mean)
        average(Tensor(dist.get_rank()))
        dist.barrier()
        """,
        "all_reduce the result of the test",
    ),
    "an exit before the first step, in a function that no rank is still in": (
        """
        import os, sys
        def open_data(path):
            if not os.path.exists(path):  # split
                sys.exit(0)
        def main():
            open_data(["/", "/missing"][dist.get_rank()])
            for step in range(3):
                dist.all_reduce()
        if __name__ == "__main__":
            main()
        """,
        "look on one rank",
    ),
    "an event handler that one rank registers": (
        """
        handlers = []
        def evaluate():
            dist.all_gather()
        if dist.get_rank() == 0:  # split
            handlers.append(evaluate)
        for handler in handlers:
            handler()
        dist.barrier()
        """,
        "make the call on every rank",
    ),
    "a counter that only one rank keeps, and that ends the loop": (
        """
        best_epoch = 99
        for epoch in range(5):
            dist.all_reduce()
            if dist.get_rank() == 0:
                best_epoch = 0
            if epoch - best_epoch >= 2:  # split
                break
        dist.barrier()
        """,
        "keep every rank in the loop",
    ),
    "a handler that swallows": (
        """
        def evaluate():
            try:
                1 / dist.get_rank()
                dist.all_gather()
            except Exception:  # split
                pass
        evaluate()
        dist.barrier()
        """,
        "mend the exception",
    ),
}

# In these, several branches could have done it, and only the ways that the ranks went tell which did.
BY_THE_COUNTERS = {
    "a skip that makes its rank miss the one validation": """
        for step in range(40):
            loss = Tensor(int((step, dist.get_rank()) == (30, 1)))
            dist.all_reduce(loss.item())
            if loss.item():  # split
                continue
            if loss.item() + step == 30:
                dist.barrier(loss.item())
        """,
    "one of three ways to skip a batch": """
        for step in range(40):
            loss = Tensor(3 if (step, dist.get_rank()) == (20, 1) else 0)
            if loss.item() == 2:
                continue
            if loss.item() == 3:  # split
                continue
            if loss.item() == 4:
                continue
            dist.all_reduce(loss.item())
        dist.barrier()
        """,
    "a call that is skipped once, with no other arm": """
        def train(batch):
            if batch.size() >= 0:
                if batch.size() != 1:  # split
                    if batch.size() != 2:
                        dist.all_reduce(batch.size())
        for step in range(40):
            train(Tensor(int((step, dist.get_rank()) == (20, 1))))
        dist.barrier()
        """,
    "one of two silent handlers": """
        def train(batch):
            try:
                try:
                    batch.size() / batch.size()
                    dist.all_reduce()
                except KeyError:
                    batch.release()
            except ZeroDivisionError:  # split
                pass
        for step in range(40):
            train(Tensor(int((step, dist.get_rank()) != (20, 1))))
        dist.barrier()
        """,
    "a counter that falls behind, far from the test that reads it": """
        class Meter:
            step = 0
            def count(self, batch):
                if batch.size():  # split
                    self.step += batch.size()
        meter = Meter()
        for index in range(60):
            meter.count(Tensor(int((index, dist.get_rank()) != (22, 1))))
            dist.all_reduce()
            if meter.step % 10 == 0:
                dist.all_gather()
        """,
    "a rank that exits with success": """
        import sys
        def check(batch):
            if batch.size() < 0:
                sys.exit(0)
            if batch.size() == 0:  # split
                sys.exit(0)
        for step in range(40):
            check(Tensor(int((step, dist.get_rank()) != (20, 1))))
            dist.all_reduce()
        """,
}


def first_finding(folder, source, version="3.11", ranks=2):
    return diagnose(hang_of(folder, source, python(version), ranks)).findings[0]


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.13"])
@pytest.mark.parametrize("name", BY_THE_SOURCE)
def test_the_branch_is_found_and_chooses_the_fix(name, version, tmp_path):
    source, advice = BY_THE_SOURCE[name]
    finding = first_finding(tmp_path, source, version)
    assert [finding.diverged_at.line] == marked(source, "split") == [finding.locations[0].line]
    assert advice in finding.fix


@pytest.mark.parametrize("version", COUNTING)
@pytest.mark.parametrize("name", BY_THE_COUNTERS)
def test_the_ways_that_ranks_went_tell_like_branches_apart(name, version, tmp_path):
    source = BY_THE_COUNTERS[name]
    finding = first_finding(tmp_path, source, version, ranks=3)
    assert [finding.diverged_at.line] == marked(source, "split")
    assert [route.ranks for route in finding.diverged_at.routes] == [(1,), (0, 2)]
    assert (finding.diverged_at.certain, finding.ranks) == (True, [1])


@pytest.mark.parametrize("version", COUNTING)
def test_the_jobs_own_code_may_be_an_installed_package(version, tmp_path):
    source, package = BY_THE_COUNTERS["a call that is skipped once, with no other arm"], tmp_path / "site-packages/app"
    package.mkdir(parents=True)
    at = first_finding(package, source, version).diverged_at
    assert ([at.line], at.certain) == (marked(source, "split"), True)


@pytest.mark.parametrize("version", COUNTING[2:])
@pytest.mark.parametrize("leave", ["return", "continue"])
def test_a_bare_exit_that_no_counter_shows_is_seen_for_a_while(leave, version, tmp_path):
    source = f"""
        def train(rank):
            for step in range(40):
                loss = step * rank
                if loss == 98:
                    {leave}
                if loss == 30:  # split
                    {leave}
                if loss == 99:
                    {leave}
                dist.all_reduce()
        train(dist.get_rank())
        dist.barrier()
        """
    at = first_finding(tmp_path, source, version).diverged_at
    assert ([at.line], at.routes[0].ranks) == (marked(source, "split"), (1,))


def test_a_rank_that_has_finished_is_compared_by_its_history(tmp_path):
    source = """
        import os
        def save(rank):
            if not os.path.exists(["/", "/missing"][rank]):  # split
                return
            dist.barrier()
        def main(rank):
            if rank == 1 and os.environ.get("DRY_RUN"):
                return
            for epoch in range(2):
                dist.all_reduce()
            save(rank)
            dist.barrier()
        main(dist.get_rank())
        """
    finding = first_finding(tmp_path, source, "3.10")
    assert (finding.cause, [finding.diverged_at.line]) == ("rank-exited", marked(source, "split"))
    assert all(each.line != 8 for each in finding.locations), "rank 1 has issued collectives after that exit"


def test_an_installed_job_keeps_its_lines_under_a_launcher_of_the_users(tmp_path):
    source, package = BY_THE_COUNTERS["a rank that exits with success"], tmp_path / "site-packages/app"
    package.mkdir(parents=True)
    evidence = hang_of(package, source, python("3.11"))
    for process in evidence.snapshots[-1].processes:
        process.origin = (Frame("/job/launch.py", 3, "<module>"),)
    assert [diagnose(evidence).findings[0].locations[0].line] == marked(source, "split")


def test_a_rank_that_waits_for_its_gpu_while_it_logs_did_not_diverge_there(tmp_path):
    source = """
        for step in range(40):
            loss = Tensor(step * dist.get_rank())
            if loss.item() != 30:  # split
                dist.all_reduce()
            if dist.get_rank() == 0:
                shown = loss.item()
        dist.barrier()
        """
    evidence = hang_of(tmp_path, source, python("3.11"))
    first = evidence.snapshots[-1].processes[0]
    first.main.stack = (Frame(str(tmp_path / "train.py"), 7, "<module>"),)
    job = JobIndex(evidence)
    found = compare_ranks(job, group_by_position(job, {}))
    assert [found.at.frame.line] == marked(source, "split")


def test_a_loop_over_one_of_a_dictionarys_values_is_none_over_its_keys():
    outline = Outline(ast.parse("handlers = {}\nfor handler in handlers[event]:\n    dist.barrier()"))
    assert "keys" not in [each.basis for each in outline.describe(outline.points[2])[0].inputs]


def test_an_exit_that_tests_the_rank_may_be_taken_late_in_a_loop(tmp_path):
    source = """
        def train(step, rank):
            if rank == 1 and step == 3:  # split
                return
            dist.all_reduce()
        for step in range(5):
            train(step, dist.get_rank())
        dist.barrier()
        """
    assert [first_finding(tmp_path, source, "3.10").diverged_at.line] == marked(source, "split")


@pytest.mark.parametrize(
    ("test", "basis"),
    [("self.local_rank is None", "fixed"), ("self.loader is None", "unknown"), ("self.writer is None", "rank")],
)
def test_a_test_for_none_reads_no_rank_or_data_by_its_name_alone(test, basis):
    outline = Outline(ast.parse(f"self.writer = Writer() if rank == 0 else None\nif {test}:\n    dist.barrier()"))
    assert [each.basis for each in outline.describe(outline.points[2])[0].inputs] == [basis]


def test_a_branch_that_governs_no_collective_is_not_where_the_ranks_diverged(tmp_path):
    source = """
        def note(batch):
            if batch.size():
                seen = batch.size()
        for step in range(40):
            note(Tensor(int((step, dist.get_rank()) == (20, 1))))
        (dist.barrier, dist.all_reduce)[dist.get_rank()]()
        """
    finding = first_finding(tmp_path, source)
    assert (finding.diverged_at, finding.locations[1].note) == (None, "rank 1 took this branch once")


def test_a_call_is_marked_with_the_test_on_the_rank_that_it_runs_under(tmp_path):
    source = BY_THE_SOURCE["a test on the rank, two calls up"][0]
    sources = hang_of(tmp_path, source).sources
    guarded = {each.text: each.rank_condition for each in sources.values() if each.rank_condition}
    assert guarded == {"evaluate()": marked(source, "split")[0]}


@pytest.mark.parametrize(("test", "line"), [('"RANK" in os.environ', None), ('os.environ["RANK"] == "0"', 2)])
def test_asking_whether_the_job_has_ranks_is_no_test_on_the_rank(test, line):
    assert Outline(ast.parse(f"flag = {test}\nif flag:\n    dist.barrier()")).rank_condition(3) == line


@pytest.mark.parametrize(
    ("test", "line"),
    [
        ('int(os.environ["LOCAL_RANK"]) > 0', 1),
        ('os.getenv("SLURM_PROCID") == "0"', 1),
        ('os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0"', 1),
        ('settings["local_rank"] == 0', 1),
        ('int(os.environ["LOCAL_WORLD_SIZE"]) > 1', None),
        ("mlflow_rank == 0", 1),
        ("use_low_rank", None),
        ("args.lora_rank > 0", None),
        ("torch.linalg.matrix_rank(weight) < 8", None),
    ],
)
def test_a_launchers_variable_is_a_rank_and_that_of_a_matrix_is_not(test, line):
    assert Outline(ast.parse(f"if {test}:\n    dist.barrier()")).rank_condition(2) == line


def test_without_counters_a_choice_among_like_branches_is_not_called_certain(tmp_path):
    finding = first_finding(tmp_path, BY_THE_COUNTERS["one of three ways to skip a batch"], "3.10")
    assert not finding.diverged_at.certain


@pytest.mark.parametrize("seed", range(6))
def test_a_skip_is_found_wherever_and_whenever_it_happens(seed, tmp_path):
    """Also after the counters have wrapped round, which takes 8,178 steps."""
    chance = random.Random(seed)
    steps, guilty, rank = chance.choice([30, 500, 9000]), chance.randrange(4), chance.randrange(2)
    skips = [chance.choice(["return", "return batch.size()", "raise KeyError"]) for _ in range(4)]
    source = "def train(batch):\n"
    source += "".join(f"    if batch.size() == {index}:\n        {skip}\n" for index, skip in enumerate(skips))
    source += f"""    dist.all_reduce(batch.size())
for step in range({steps}):
    try:
        train(Tensor({guilty} if (step, dist.get_rank()) == ({chance.randrange(10, steps)}, {rank}) else -1))
    except KeyError:
        pass
dist.barrier()"""
    finding = first_finding(tmp_path, source, chance.choice(COUNTING[:3]))
    assert 2 + 2 * guilty in [each.line for each in finding.locations[:2]]
    assert finding.diverged_at.routes[0].ranks == (rank,)


def test_the_first_difference_is_told_though_later_calls_paired_up(tmp_path):
    source = """
        for step in range(20):
            dist.all_reduce()
            if (step, dist.get_rank()) != (12, 1):
                dist.all_reduce()
        dist.barrier()
        """
    told = (
        "first differ at #26, which paired all_reduce at train.py:5 on rank 0 with all_reduce at train.py:3 on rank 1"
    )
    assert any(told in line for line in first_finding(tmp_path, source).evidence)


def test_a_call_that_is_written_once_for_each_role_is_no_divergence(tmp_path):
    source = """
        for step in range(20):
            if dist.get_rank() == 0:
                dist.broadcast(step)
            else:
                dist.broadcast(None)
            if Tensor(step + dist.get_rank()).item() == 20:  # split
                dist.all_gather()
        dist.barrier()
        """
    finding = first_finding(tmp_path, source)
    assert [finding.diverged_at.line] == marked(source, "split")
    assert "Their collectives come from the same lines before #21." in finding.evidence


def test_where_no_branch_explains_it_the_report_says_so(tmp_path):
    source = """
        if __name__ == "__main__":
            (dist.barrier, dist.all_reduce)[dist.get_rank()]()
        """
    finding = first_finding(tmp_path, source)
    assert finding.diverged_at is None
    assert NOT_FOUND in finding.evidence
    assert "does not say why" in finding.fix


def test_ranks_whose_histories_differ_are_not_twins(tmp_path):
    source = """
        for step in range(9):
            if (step, dist.get_rank()) == (4, 1):
                dist.all_reduce()
            else:
                dist.all_reduce()
        (dist.barrier, dist.barrier, dist.barrier, dist.all_gather)[dist.get_rank()]()
        """
    _, digest = trim_evidence(hang_of(tmp_path, source, ranks=4))
    first, odd, alike, _ = (each.likeness for each in digest.ranks)
    assert first == alike != odd


def test_a_large_job_keeps_one_history_for_ranks_that_are_alike(tmp_path):
    source = BY_THE_COUNTERS["one of three ways to skip a batch"]
    shared, _ = trim_evidence(hang_of(tmp_path, source, ranks=6))
    kept = [each.rank for each in shared.snapshots[0].processes if each.ways or each.memberships[0].history]
    assert kept == [0, 1]
    finding = diagnose(shared).findings[0]
    assert ([finding.diverged_at.line], finding.ranks) == (marked(source, "split"), [1])


@pytest.mark.parametrize(
    ("case", "depends_on", "advice"),
    [
        ("checkpoint-by-each-ranks-clock", "clock", "broadcast the answer"),
        ("fsdp-vision-tower-skipped-on-text-batch", "data (`pixels`)", "dummy input"),
        ("nan-batch-skipped-on-one-rank", "data", "on all ranks or on none"),
        ("lightning-callback-returns-before-barrier", "the rank", "above the `return`"),
        ("stream-filter-uneven", "data", "the same number of batches"),
    ],
)
def test_a_real_job_gets_the_fix_for_its_reason(case, depends_on, advice):
    finding = diagnose(recorded(case)).findings[0]
    assert depends_on in finding.diverged_at.depends_on[0]
    assert advice in finding.fix
