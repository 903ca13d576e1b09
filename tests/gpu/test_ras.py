"""NCCL's RAS service, played by a small server."""

import contextlib
import os
import subprocess
import sys

from hangdog.collect.collectives import nccl_ras
from tests.support.jobs import free_port

ANSWER = """OK
Errors
======

INCOMPLETE
  Missing communicator data from 1 job process
  Process 905 on node 10.0.0.9 managing GPU 5

#0-0 (0a1b2c3d4e5f6a7b) INCOMPLETE
  Missing communicator data from 1 rank
  The missing rank: 21 -- GPU 5 managed by process 905 on node 10.0.0.9

DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 906 on node 10.0.0.9 managing GPU 6

Warnings
========

#0-1 (1a1b2c3d4e5f6a7b) MISMATCH
  Communicator ranks have different AllReduce operation counts
  6 ranks have launched up to operation 50
  2 ranks have launched up to operation 49
  Rank 0 -- GPU 0 managed by process 700 on node 10.0.0.7
  Rank 2 -- GPU 2 managed by process 702 on node 10.0.0.7
  Communicator ranks have different Broadcast operation counts
  7 ranks have not launched any operations
  Rank 3 has launched up to operation 1 -- GPU 3 managed by process 703 on node 10.0.0.7
"""
SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])), reuse_port=True)
print("ready", flush=True)
while not (request := (client := server.accept()[0]).recv(100)):
    client.close()
print(request, flush=True)
client.sendall(sys.argv[2].encode())
"""
FOUND = [("unresponsive", 905, "10.0.0.9"), ("unresponsive", 906, "10.0.0.9")]
FOUND += [("behind", 700, "10.0.0.7"), ("behind", 702, "10.0.0.7")]


@contextlib.contextmanager
def serving(port, configured):
    environment = os.environ | {"NCCL_RAS_ADDR": f"localhost:{configured}"}
    command = [sys.executable, "-c", SERVER, str(port), ANSWER]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.stdout.readline()
            yield server
        finally:
            server.kill()


def test_those_behind_or_silent_are_named_and_one_that_is_ahead_is_not():
    port = free_port()
    with serving(port, port) as server:
        assert [(each.kind, each.pid, each.address) for each in nccl_ras.outliers([server.pid], "node0")] == FOUND
        assert "VERBOSE STATUS" in server.stdout.readline()


def test_on_a_shared_port_we_call_until_our_own_process_answers_and_tell_the_others_nothing():
    port = free_port()
    with contextlib.ExitStack() as stack:
        ours, *others = (stack.enter_context(serving(port, port)) for _ in range(3))
        assert len(nccl_ras.outliers([ours.pid], "node0")) == len(FOUND)
        assert [each.poll() for each in others] == [None, None]


def test_another_jobs_service_and_the_jobs_other_ports_are_not_called():
    theirs, other = free_port(), free_port()
    with serving(theirs, theirs) as stranger, serving(other, theirs) as ours:
        assert nccl_ras.outliers([ours.pid], "node0") == []
        assert (stranger.poll(), ours.poll()) == (None, None)
