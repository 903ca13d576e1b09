"""The probe inside real torch: what it counts, and that the job computes the same."""

import json
import re
import subprocess
import sys

import pytest

from hangdog.collect.probe_client.injection import probe_folder
from hangdog.model.evidence import decode_evidence
from tests.support.jobs import hangdog, watched, write_script
from tests.support.probed import look, started


def test_progress_keeps_training_and_validation_apart(tmp_path):
    source = """
        import threading, torch
        def make(rows):
            return torch.utils.data.DataLoader(torch.randn(rows, 4), batch_size=2)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        validation = make(6)
        for epoch in range(3):
            for batch in make(10):
                model(batch).sum().backward()
                optimizer.step()
            for index, batch in enumerate(validation):
                if (epoch, index) == (2, 1):
                    threading.Event().wait()
    """
    with watched(tmp_path, source, "--on-hang", "kill") as job:
        assert job.wait() == 124
        evidence = decode_evidence((job.incidents()[0] / "evidence.json").read_bytes(), "")
        assert job.reports()[0]["positions"][0]["phase"] == "validation"
    progress = evidence.snapshots[-1].processes[0].progress
    assert (progress.steps, progress.batches) == (15, 23)
    loaders = [(each.training, each.length, each.passes, each.served, each.state) for each in progress.loaders]
    assert loaders == [(True, 5, 3, 5, "exhausted"), (False, 3, 3, 2, "active")]


def test_under_torch_compile_the_graphs_and_the_weights_are_the_same(tmp_path):
    source = """
        import json, torch
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, backend="eager", fullgraph=True)
        step = torch.compile(optimizer.step, backend="eager")
        for batch in torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=2, shuffle=True, num_workers=1):
            forward(batch).sum().backward()
            step()
        graphs = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
        print(json.dumps([graphs, model.weight.tolist()]))
    """
    command = [sys.executable, write_script(tmp_path, source)]
    bare = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    probed = hangdog("run", "--", *command, cwd=tmp_path)
    assert json.loads(probed.stdout) == json.loads(bare.stdout)
    assert re.sub(r"\d+", "", probed.stderr) == re.sub(r"\d+", "", bare.stderr)  # torch logs times and pids


def test_a_look_imports_nothing_into_the_job(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo", init_method="file://" + __file__ + ".store", rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        before = set(sys.modules)
        print(flush=True), input()
        print(sorted(set(sys.modules) - before))
    """
    with probe_folder() as probes, started(probes, tmp_path, source, interpreter=sys.executable) as process:
        (rank,) = look(probes, process.pid).processes
        assert rank.memberships[0].history.sites[0].stack
        assert process.communicate("\n")[0] == "[]\n"


def test_a_mismatch_inside_compiled_code(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        @torch.compile(backend="aot_eager", fullgraph=True)
        def total(loss):
            dist.all_reduce(loss)
            return loss * 2
        total(torch.ones(4))
        if dist.get_rank() == 0:
            total(torch.ones(4))
        dist.barrier()
    """
    with watched(tmp_path, source, "--on-hang", "kill", "--stall-after", "60s", ranks=2) as job:
        found = job.wait_for_report("hung")["findings"][0]
    assert (found["cause"], found["ranks"]) == ("collective-mismatch", [0])
    assert 9 in [place["line"] for place in found["locations"]]


def test_a_missing_private_api_costs_a_detail_and_not_the_diagnosis(tmp_path):
    source = """
        import torch, torch.distributed as dist
        del torch._C._distributed_c10d._dump_fr_trace
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """
    with watched(tmp_path, source, "--on-hang", "kill", ranks=2) as job:
        report = job.wait_for_report("stalled")
    assert report["likely_hung"]
    assert (report["findings"][0]["cause"], report["findings"][0]["ranks"]) == ("collective-mismatch", [1])
    assert "no Flight Recorder" in " ".join(report["assumptions"])


@pytest.mark.slow
def test_collectives_are_progress_but_a_side_threads_are_not(tmp_path):
    source = """
        import threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def keep_reducing(group, times):
            for _ in range(times):
                dist.all_reduce(torch.ones(1), group=group)
                time.sleep(0.1)
        keep_reducing(None, 120)
        threading.Thread(target=keep_reducing, args=(dist.new_group(), 9999), daemon=True).start()
        print("main thread done", flush=True)
        input()
    """
    with watched(tmp_path, source, "--stall-after", "8s", ranks=1) as job:
        job.wait_for_output("main thread done")
        assert [report for report in job.reports() if report["findings"][0]["locations"][0]["line"] in (5, 6)] == []
        job.wait_for_output("stalled [awaiting-input]")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("uneven-data", "uneven-data"),
        pytest.param("rank-zero-only", "collective-mismatch", marks=pytest.mark.slow),
        pytest.param("forked-lock", "fork-unsafe", marks=pytest.mark.slow),
    ],
)
def test_demo(tmp_path, monkeypatch, name, cause):
    monkeypatch.setenv("TMPDIR", "/tmp")
    done = hangdog("demo", name, cwd=tmp_path)
    assert done.returncode == 0
    assert f"hangdog: hung [{cause}]" in done.stderr
