"""What a lost node costs, for docs/benchmarks.md. As root, from the checkout: python -m benchmarks.nodes [PART...]"""

import argparse
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.cluster import losses
from tests.support.jobs import wait_for

STACKS = ("ddp", "fsdp2", "trainer")
SAVE_STEPS, TIMEOUT_S = 8, 60
RANKS, SPARES, LOSSES = 32, 2, 10


def table(folder, args):
    """Each stack meets each kind of loss, on node 0 and node 1 by turns."""
    for row, stack in enumerate(STACKS):
        if stack not in (args.stack or STACKS):
            continue
        clean = losses.clean_weights(folder / stack, stack, args.gpu)
        for column, how in enumerate(losses.LOSSES):
            if how not in (args.loss or losses.LOSSES):
                continue
            host = (row + column) % 2
            found = losses.lose_a_node(folder / f"{stack}-{column}", stack, how, host, args.gpu)
            report = next(each for each in found.reports if each["faulty_nodes"])
            said = f"{report['verdict']} [{report['findings'][0]['cause']}] {report['faulty_nodes']}"
            said += f", {len(found.reports)} incidents"
            cost = f"{found.again} steps again, launch after {found.launch_s:.0f} s, training {found.training_s:.0f} s"
            print(f"{stack}, node {host} {how}: {cost}; same weights: {found.weights == clean}; {said}", flush=True)


def torchrun(folder, args):
    """The Trainer with its own checkpoints under plain torchrun, whose rendezvous keeps a third node in reserve."""
    variables = losses.variables_of(folder) | {"SAVE_STEPS": str(SAVE_STEPS), "OWN_RESUME": "1"}
    variables |= {"TIMEOUT_S": str(TIMEOUT_S), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = losses.elastic("trainer", 2, "--max-restarts=3")
    for how, host in (("killed", 1), ("powered off", 1), ("killed", 0)):
        with losses.cluster_of(folder / f"{how}-{host}", 3) as cluster:
            for each in range(3):
                if each == 2:
                    wait_for(lambda: cluster.log(0), "the first two nodes", losses.PATIENCE_S)
                cluster.start(each, None, command, **variables)
            struck = cluster.strike_after(losses.LOST_AT + 3, host, how)
            if status := cluster.jobs[1 - host].process.wait(losses.PATIENCE_S):
                print(f"node {host} {how}: the job failed with status {status}", flush=True)
            else:
                found = losses.outcome(cluster, struck)
                print(f"node {host} {how}: {found.again} steps again, training {found.training_s:.0f} s", flush=True)


def crowd(folder, args):
    """Many supervisors lose one at a time. A new pod comes for each that is killed, and a frozen one wakes later."""
    chance, flags = random.Random(args.seed), "--on-hang restart --grace 2s --max-restarts 20 --give-up-after 30s"
    with losses.cluster_of(folder, RANKS + SPARES + LOSSES) as cluster:

        def running(attempt):
            wait_for(lambda: len(losses.ranks_running(cluster, attempt)) == RANKS, "the ranks", losses.PATIENCE_S)
            return losses.ranks_running(cluster, attempt)

        for host in range(RANKS + SPARES):
            losses.light_rank(cluster, host, host, RANKS, flags)
        hosts, gone = running(0), set()
        for number in range(LOSSES):
            rank = 0 if number == LOSSES // 2 else chance.randrange(RANKS)
            host, how = int(hosts[str(rank)].removeprefix("node")), chance.choice(("killed", "killed", "frozen"))
            began = time.monotonic()
            cluster.lose(host, how)
            if how == "killed":
                gone.add(host)
                losses.light_rank(cluster, RANKS + SPARES + number, RANKS + number, RANKS, flags)
            hosts = running(number + 1)
            assert len(set(hosts.values())) == RANKS and f"node{host}" not in hosts.values()
            print(f"rank {rank} {how}: all {RANKS} ranks ran again after {time.monotonic() - began:.0f} s", flush=True)
            cluster.signal(host, signal.SIGCONT)
        (folder / "work/finish").touch()
        statuses = {job.process.wait(losses.PATIENCE_S) for host, job in cluster.jobs.items() if host not in gone}
        extra = losses.ranks_running(cluster, LOSSES + 1)
        print(f"exit statuses: {statuses}; incidents: {len(cluster.reports())}; further attempts: {bool(extra)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (table, torchrun, crowd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--gpu", action="store_true", help="run the table on the stand-in GPUs")
    parser.add_argument("--stack", action="append", choices=STACKS, help="only this row of the table")
    parser.add_argument("--loss", action="append", choices=losses.LOSSES, help="only this column")
    parser.add_argument("--seed", type=int, default=0, help="of the crowd's losses")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or parts:
            print(f"== {name}", flush=True)
            (own := (arguments.keep or Path(scratch)).resolve() / name).mkdir(parents=True)
            parts[name](own, arguments)
