"""The manual's recipe for a whole site, as it is written there, on a real Slurm."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.jobs import BIN, HANGDOG, hangdog
from tests.support.slurm import real_slurm

MANUAL = Path(__file__).parents[2] / "docs/cluster.md"
SCRIPT = """#!/bin/bash
set -u
export PATH={bin}:$PATH HANGDOG_ON_HANG=kill
echo "sum $(python -c 'print(1 + 1)')"
srun -J python hostname
srun -N2 --label {python} stuck.py
echo "srun $?"
python stuck.py
echo "python $?"
HANGDOG_DISABLE=1 python probe.py
"""


@pytest.mark.slow
def test_a_batch_script_that_never_names_hangdog_is_watched(tmp_path):
    site = MANUAL.read_text().partition("## For a whole site")[2]
    site = site.replace("/etc/slurm", str(tmp_path)).replace("/opt/hangdog/bin/hangdog", str(HANGDOG))
    setting, prolog, functions = re.findall(r"```\w+\n(.*?)```", site, re.DOTALL)[:3]
    (tmp_path / "hangdog-prolog").write_text(prolog)
    (tmp_path / "hangdog-prolog").chmod(0o755)
    (tmp_path / "hangdog.bash").write_text(functions)
    (tmp_path / "stuck.py").write_text("import threading\nlock = threading.Lock()\nwith lock:\n    lock.acquire()\n")
    (tmp_path / "probe.py").write_text("import os\nprint('watched', 'HANGDOG_PROBE' in os.environ)\n")
    (tmp_path / "job.sh").write_text(SCRIPT.format(bin=BIN, python=sys.executable))
    (cluster := tmp_path / "slurm").mkdir()
    submit = ("env", f"HOME={tmp_path}", "sbatch", "--wait", "-N2", "-o", "job.out", "job.sh")
    with real_slurm(cluster, setting) as slurm, slurm.job(tmp_path, *submit) as job:
        assert job.wait() == 0
    output = (tmp_path / "job.out").read_text()
    assert {"sum 2", "srun 124", "python 124", "watched False"} <= set(output.splitlines()), output
    (found,) = json.loads(hangdog("status", "--json", tmp_path / "hangdog-runs").stdout)["runs"]
    assert found["dir"].endswith("/slurm-1")
    assert [(each["cause"], each["nodes"]) for each in found["episodes"]] == [
        ("lock-cycle", ["alpha", "beta"]),
        ("lock-cycle", ["alpha"]),
    ]
