"""A cell that deadlocks in a real kernel."""

import pytest

from tests.support.jobs import Job, script_command, wait_for

DEFINITIONS = """\
import threading
lock = threading.Lock()
def save():
    with lock:
        pass
"""
CELLS = [DEFINITIONS, "import hangdog; hangdog.watch(dir='watch')", "with lock:\n    save()"]

# It prints what the front end would show under the last cell.
FRONT_END = f"""
    import os
    from jupyter_client.manager import KernelManager
    del os.environ["PYTEST_CURRENT_TEST"]  # or the kernel leaves its standard error alone
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(100)
    for cell in {CELLS[:-1]!r}:
        client.execute(cell, reply=True)
    last = client.execute({CELLS[-1]!r})
    while message := client.get_iopub_msg():
        if message["msg_type"] == "stream" and message["parent_header"].get("msg_id") == last:
            print(message["content"]["text"], end="", flush=True)
"""


def test_the_report_shows_the_cells_lines_and_comes_under_the_cell_that_hangs(tmp_path):
    pytest.importorskip("ipykernel")
    with Job(tmp_path, script_command(tmp_path, FRONT_END), {"IPYTHONDIR": str(tmp_path / "ipython")}) as job:
        (report,) = wait_for(job.reports, "a report")
        assert report["verdict"] == "hung" or report["likely_hung"]
        finding = report["findings"][0]
        lines = [(each["file"], each["line"], each["code"]) for each in finding["locations"]]
        assert (finding["cause"], lines[0]) == ("lock-cycle", ("In[1]", 4, "with lock:"))
        assert ("In[3]", 2, "save()") in lines
        wait_for(lambda: "In[1]:4" in job.stdout, "the report under the cell", 20)
