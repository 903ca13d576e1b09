"""The mutation benchmark's own parts: a wrong answer key would make its figures mean nothing."""

import ast
import io
import random
import subprocess
import sys
import tokenize
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.mutation import faults, sites, traces, triggers
from benchmarks.mutation.catalogue import PROGRAMS, SCRIPT, STARTUP, Program
from benchmarks.mutation.mutator import Mutant, apply, mutant
from benchmarks.mutation.outcome import HELD_S, Motion
from benchmarks.mutation.score import Score, summary
from benchmarks.mutation.trial import Trial
from tests.support.jobs import BIN, Job

LOOP = """import queue


def produce(box):
    total = 0
    for step in range(6):
        box.put(step)
        total += step
    print(total)


box = queue.Queue()
produce(box)
print(box.qsize())
"""


@pytest.fixture(scope="module")
def mutants():
    return [mutant(1, number) for number in range(80)]


@pytest.fixture(scope="module")
def loop_places():
    class Loop(Program):
        def source(self, file=SCRIPT):
            return LOOP

    trace = traces.take(Loop("loop", 0, 1))[SCRIPT]
    return {place.statement.lineno: place for place in sites.places(LOOP, trace)}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_is_of_real_size_and_its_trace_is_current(program):
    assert 150 <= len(program.source().splitlines()) <= 300
    kinds = {kind for each in traces.load(program)[SCRIPT].beneath.values() for kind in each}
    assert kinds >= {"collective" if program.ranks else "handover", "step", "loader"}


def test_a_seed_gives_the_same_mutants_and_another_seed_others(mutants):
    assert mutant(1, 7) == mutants[7]
    assert len({each.source for each in [*mutants, *(mutant(2, number) for number in range(20))]}) > 95
    assert {each.fault for each in mutants} == set(faults.FAULTS)


def test_a_mutant_is_its_program_and_the_planted_lines(mutants):
    for each in mutants:
        lines, original = each.source.splitlines(), PROGRAMS[each.program].source().splitlines()
        kept = [text.strip() for line, text in enumerate(lines, 1) if line not in each.planted]
        remaining = iter(kept)
        assert all(text.strip() in remaining for text in original), each.name
        added = Counter(kept) - Counter(text.strip() for text in original)
        assert all(text in lines for text in added), f"{each.name}: only the module's top level may have more"
        assert each.planted and not set(each.planted) & set(each.statement)


def test_a_mutant_has_no_unknown_name_and_no_comment_of_its_own(mutants, tmp_path):
    def comments(source):
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        return [token.string for token in tokens if token.type == tokenize.COMMENT]

    for each in mutants:
        ast.parse(each.source)
        assert comments(each.source) == comments(PROGRAMS[each.program].source())
        (tmp_path / f"{each.name}.py").write_text(each.source)
    command = [BIN / "ruff", "check", "--isolated", "--no-cache", "--select=F821,F811,F70", tmp_path]
    check = subprocess.run(command, capture_output=True, text=True)
    assert check.returncode == 0, check.stdout


@pytest.mark.parametrize("seed", range(20))
def test_a_random_trigger_fires_once_and_on_its_rank(seed):
    site = traces.Site({0: 1 + seed * 7, 1: 1 + seed * 7, 2: 3})
    trigger, fired = triggers.once(site, random.Random(seed)), []
    for rank, count in site.visits.items():
        scope = {"random": random, "os": SimpleNamespace(environ={"RANK": str(rank)})}
        exec(trigger.setup, scope)
        fired += [rank for _ in range(count) if eval(trigger.when, scope)]
    assert fired == [trigger.rank]


def test_a_test_on_the_data_separates_one_visit():
    visits = [{"rank": index % 2, "values": {"loss": loss}} for index, loss in enumerate([2.31, 2.37, 0.9, 0.9])]
    assert list(traces.outliers(visits)) == [traces.Outlier("loss", True, 2.34, 1)]


def test_a_trace_counts_visits_and_weighs_statements_by_what_runs_beneath(loop_places):
    assert {line: place.site.visits[0] for line, place in loop_places.items()} == {5: 1, 6: 1, 7: 6, 8: 6, 9: 1}
    weights = {line: place.weight_of_skipping([place.statement]) for line, place in loop_places.items()}
    assert weights[6] == weights[7] > weights[8] == weights[9] > weights[5]


@pytest.mark.parametrize("fault", [faults.skipped_once, faults.swallowed])
def test_a_planted_fault_strikes_once(fault, loop_places):
    (_, plant), *_ = fault(loop_places[7])
    source, _, statement = apply(LOOP, plant(random.Random(0)), loop_places[7].statement)
    assert source.splitlines()[statement[0] - 1].strip() == "box.put(step)"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).split()[-2:] == ["15", "5"]


@pytest.mark.parametrize("forked", [False, True])
def test_the_launcher_ends_the_other_ranks_when_one_fails(forked, tmp_path):
    launcher = [] if forked else [STARTUP / "launch.py", "2"]
    environment = {"PYTHONPATH": str(STARTUP), "MUTATION_RANKS": "2"} if forked else {}
    (tmp_path / SCRIPT).write_text("import os, time\ntime.sleep(600 * int(os.environ['RANK']))\nraise SystemExit(3)")
    with Job(tmp_path, [sys.executable, *launcher, SCRIPT], environment) as job:
        assert job.wait() == 1
        assert not job.survivors()


@pytest.mark.parametrize(
    ("printed", "shares", "hangs"),
    [
        pytest.param(0, (0, 0, 0), True, id="asleep"),
        pytest.param(0, (0.002, 0.4, 0.4), True, id="polling-in-a-crowd"),
        pytest.param(1, (0, 0, 0), False, id="printing"),
        pytest.param(0, (0.03, 0.9, 0.4), False, id="starved"),
        pytest.param(0, (0, 0, 1), False, id="waiting-for-the-disk"),
        pytest.param(0, (1, 0, 1), False, id="working"),
    ],
)
def test_a_job_hangs_only_if_it_neither_prints_nor_works(printed, shares, hangs):
    motion = Motion(job=None)
    for second in range(HELD_S + 1):
        motion.samples.append((second, printed * second, {"1": [share * second for share in shares]}))
        assert motion.hangs == (hangs and second == HELD_S)


def scored(outcome, *lines, verdict="hung", **fields):
    finding = {"cause": "unknown", "ranks": [1], "locations": [{"file": "/job/train.py", "line": n} for n in lines]}
    trial = Trial(Mutant("1-000", "ddp", "skipped-once", "", [10], [11], 1), outcome, False, [])
    return Score(trial, [{"verdict": verdict, "findings": [finding | fields]}])


def test_only_the_first_three_places_count():
    assert scored("hung", 1, 2, 10).named
    assert not scored("hung", 1, 2, 3, 10).named
    assert not scored("hung", 1, 2, 10, diverged_at={"file": "/job/train.py", "line": 3}).named
    assert not scored("hung", 1, diverged_at={"file": "/lib/module.py", "line": 10}).named
    assert scored("hung", 10, 1).first and not scored("hung", 1, 10).first
    assert not scored("hung", 10, diverged_at={"file": "/lib/module.py", "line": 10}).first
    assert scored("hung", 11).near and not scored("hung", 11).named


def test_the_summary_counts_misses_silence_and_false_alarms():
    silent = Score(scored("crashed").trial, [])
    scores = [scored("hung", 10), scored("hung", 11, verdict="stalled"), silent, scored("finished")]
    total = [cell.strip() for cell in summary(scores).splitlines()[-1].split("|")[1:-1]]
    assert total == ["all", "4", *["1 of 3 (33%)"] * 2, *["2 of 3 (67%)"] * 2, *["1 of 2 (50%)"] * 2]
