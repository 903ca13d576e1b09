"""Follows docs/tutorial.md: saves its script, applies its edits, and runs its `hangdog run` commands."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support.jobs import BIN, Job, free_port, hangdog

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def edited(script, diff):
    before = "".join(line[1:] for line in diff.splitlines(keepends=True) if not line.startswith("+"))
    after = "".join(line[1:] for line in diff.splitlines(keepends=True) if not line.startswith("-"))
    assert script.count(before) == 1, before
    return script.replace(before, after)


def runs():
    """Yield each command, the script as it stands by then, and the output that the page shows."""
    script = ""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            script = block
        elif language == "diff":
            script = edited(script, block)
        elif block.startswith("$ hangdog run"):
            command, _, shown = block.removeprefix("$ ").partition("\n")
            yield command, script, shown


def test_the_edits_apply_and_the_reports_quote_the_lines_that_the_script_has():
    quoted = [
        (script.splitlines()[int(number) - 1].strip(), text)
        for _, script, shown in runs()
        for number, text in re.findall(r"train\.py:(\d+) in <module>  (.*)", shown)
    ]
    assert quoted
    assert [(line, text) for line, text in quoted if not text.startswith(line)] == []


@pytest.mark.slow
def test_the_job_hangs_then_finishes_and_then_resumes_to_the_same_loss(tmp_path):
    environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "PET_MASTER_PORT": str(free_port())}
    statuses, losses = [], []
    for command, script, shown in runs():
        (tmp_path / "train.py").write_text(script)
        with Job(tmp_path, shlex.split(command), environment) as job:
            statuses.append(job.wait())
            losses.append(job.stdout.splitlines())
            for line in re.findall(r"^(?:hangdog: \w+ \[[\w-]+\]|diverged at .*|fix: .*)", shown, re.MULTILINE):
                assert line in job.stderr
    assert statuses == [124, 0, 0]
    assert len(losses[1]) == 3
    assert losses[2] == losses[1]
    assert job.stderr.count("Saved step 33") == 1
    (node,) = json.loads(hangdog("status", "--json", cwd=tmp_path).stdout)["nodes"]
    assert sorted((rank["rank"], rank["steps"]) for rank in node["ranks"]) == [(0, 60), (1, 60)]
