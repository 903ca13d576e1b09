# /// case
# story = "Rank 0 spins in allreduce. The main thread of rank 1 waits for an event, and its side thread joins the call late."
# ranks = 0
# needs = ["mpi4py"]
# expect = "healthy"
# offline = true
# ///
import os
import sys
import threading
import time

if "OMPI_COMM_WORLD_RANK" not in os.environ:
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "--mca", "plm", "isolated"]
    os.execvp("mpirun", ["mpirun", *options, "--mca", "oob_tcp_if_include", "lo", "-n", "2", sys.executable, __file__])

from mpi4py import MPI

comm = MPI.COMM_WORLD
comm.allreduce(1)
if comm.rank == 0:
    comm.allreduce(1)
else:
    def upload_and_report():
        time.sleep(12)
        comm.allreduce(1)

    reporter = threading.Thread(target=upload_and_report)
    reporter.start()
    reporter.join()
