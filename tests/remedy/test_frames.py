"""The job's frames are read and set under each Python, whose bytecode and frames differ."""

import subprocess
from pathlib import Path

import pytest

import hangdog
from tests.support import pythons

PROGRAM = """
import contextlib, sys
from hangdog.remedy.state.hand_written import loop_heads
from hangdog.remedy.state.tracking import frames

def look():
    frame, site = frames.of_job()[-2]
    return frame, site, [frames.iterator_at(frame, place) for _, place in site.loops]

def feed():
    yield look
    yield look

def train(epochs, batches):
    best, seen = 0, []
    with contextlib.nullcontext():
        for epoch in epochs:
            while True:
                try:
                    for i, batch in batches:
                        spent = [n for n in range(i)]
                        frame, site, iterators = batch()
                        assert [loop.label for loop, _ in site.loops] == ["for epoch#0", "while#0", "for i, batch#0"]
                        assert iterators == [epochs, None, batches], iterators
                        assert "spent" in site.dead and not {"best", "seen"} & site.dead
                        frames.assign(frame, {"best": 7 + i})
                        seen.append(best)
                except KeyError:
                    continue
                break
    return seen

assert train(iter(range(1)), enumerate(feed())) == [7, 8]

def count():
    total = 0
    for step in range(4):
        total += (
            step
        )
    return total

def entered(loop):
    frame = frames.of_job()[-2][0]
    heads.append(loop.label)
    if len(heads) == 2:
        frames.assign(frame, {"total": 100})
        loop_heads.stop()

heads = []
assert loop_heads.watch(frozenset([frames.function_of(count.__code__)]), [], entered)
assert (count(), heads) == (106, ["for step#0"] * 2), heads
assert count() == 6 and sys.gettrace() is None
"""


@pytest.mark.parametrize("version", pythons.SUPPORTED)
def test_loops_are_found_and_variables_set(tmp_path, version):
    (tmp_path / "job.py").write_text(PROGRAM)
    variables = {"PYTHONPATH": str(Path(hangdog.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([pythons.python(version), tmp_path / "job.py"], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
