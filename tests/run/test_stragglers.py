"""A failed trainer that only waits is killed soon after the save, unless it may be uploading."""

import socket
import subprocess
import sys
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest

from hangdog.supervise.recover import stragglers

WAITS_FOR_A_REPLY = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1]))).recv(1)"


@pytest.mark.parametrize("is_web", [False, True])
def test_one_that_awaits_a_web_server_gets_longer(is_web, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, clock = server.getsockname()[1], SimpleNamespace(now=0)
        monkeypatch.setattr(stragglers, "WEB_PORTS", (port,) if is_web else ())
        monkeypatch.setattr(stragglers, "time", SimpleNamespace(monotonic=lambda: clock.now))
        with subprocess.Popen([sys.executable, "-c", WAITS_FOR_A_REPLY, str(port)]) as job, server.accept()[0]:
            page = SimpleNamespace(pid=job.pid, notes={"armed": True, "ending": "failed"}, counters=defaultdict(int))
            probes = SimpleNamespace(refresh=lambda: None, pages={job.pid: page})
            watcher = stragglers.Stragglers(probes, was_sent_term=lambda _: False)
            while job.poll() is None and clock.now < 200:
                watcher.end_idle()
                time.sleep(0.02)
                clock.now += 0.25
    assert job.returncode == -9
    assert (clock.now >= stragglers.UPLOAD_IDLE_S) == is_web
