"""A real Slurm whose nodes, such as alpha and beta, share one host in a network namespace of its own."""

import contextlib
import os
import subprocess
from pathlib import Path

from .jobs import Job, wait_for
from .network import Network, require

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
ReturnToService=2
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder, network):
        self._network = network
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def command(self, *words):
        return self._network.on(0, *words)

    def ask(self, *words):
        done = subprocess.run(self.command(*words), env=os.environ | self.env, capture_output=True, text=True)
        return done.stdout.strip()

    @contextlib.contextmanager
    def job(self, folder, *words):
        with Job(folder, self.command(*words), self.env) as job:
            try:
                yield job
            finally:
                self.ask("scancel", "--user=root")


@contextlib.contextmanager
def real_slurm(folder, more_configuration="", nodes=("alpha", "beta")):
    require("munged", "slurmctld", "slurmd", "srun")
    lines = (f"NodeName={name} NodeHostname=node0 Port={7001 + n} CPUs=4" for n, name in enumerate(nodes))
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, nodes="\n".join(lines)) + more_configuration)
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    with Network(1) as network, contextlib.ExitStack() as daemons:
        slurm = Slurm(folder, network)

        def start(name, *command):
            (folder / name).mkdir()
            daemons.enter_context(Job(folder / name, slurm.command(*command), slurm.env))

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "munged", "--foreground", "--force", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_for(Path(folder / "munge.socket").exists, "munge")
        start("controller", "slurmctld", "-D")
        for node in nodes:
            start(node, "slurmd", "-D", "-N", node)
        wait_for(lambda: slurm.ask("sinfo", "--noheader", "--format=%D %t") == f"{len(nodes)} idle", "idle nodes")
        yield slurm
