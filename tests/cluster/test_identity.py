import pytest

from hangdog.cluster.identity import identify
from hangdog.model.nodes import Launch, host_of

STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "3",
    "SLURM_NTASKS": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURMD_NODENAME": "gpu7",
}
MPI = {"OMPI_COMM_WORLD_SIZE": "32", "OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}


def identity(environment, command="python train.py", nodes=None):
    return identify(environment, command.split(), "host", nodes)


@pytest.mark.parametrize(
    ("environment", "command", "node", "size"),
    [
        ({}, "torchrun --nproc-per-node 8 train.py", "host", 1),
        ({}, "torchrun --nnodes=1 train.py", "host", 1),
        ({}, "torchrun --nnodes 2:4 --node-rank 1 train.py", "host#1", 4),
        ({"WORLD_SIZE": "8"}, "python spawns_its_ranks.py", "host", 1),
        ({"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, "srun python train.py", "host", 1),
        (STEP | {"SLURM_PTY_PORT": "5"}, "python train.py", "gpu7", 1),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, "python train.py", "gpu7", 1),
        (STEP, "torchrun --nnodes 4 train.py", "gpu7", 4),
        (STEP | {"SLURM_STEP_NUM_NODES": "2"}, "python train.py", "gpu7#3", 4),
        (STEP | {"PMI_SIZE": "4", "PMI_RANK": "3"}, "python train.py", "gpu7", 4),
        (STEP | MPI, "python train.py", "gpu7#9", 32),
        ({"PMI_SIZE": "4", "PMI_RANK": "3"}, "python train.py", "host#3", 4),
        ({}, "python -m torch.distributed.run --nnodes 2 --node_rank=1 train.py", "host#1", 2),
        ({}, "accelerate launch --num_machines 2 --machine_rank 1 train.py", "host#1", 2),
        ({"JOB_COMPLETION_INDEX": "5"}, "torchrun --nnodes=8 train.py", "host#5", 8),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "1", "RANK": "1", "WORLD_SIZE": "16"}, "torchrun train.py", "host#1", 2),
        ({}, "torchrun --nnode 2 --node-rank 1 train.py", "host#1", 2),
        ({}, "python train.py --nn 2 --num_nodes 2", "host", 1),
        ({}, "deepspeed --no_ssh --num_nodes=2 --node_rank=1 train.py", "host#1", 2),
        ({}, "deepspeed --no_ssh_check --num_nodes=2 train.py", "host", 1),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "python train.py", "host#1", 2),
    ],
)
def test_each_launcher_says_how_many_there_are(environment, command, node, size):
    found = identity(environment, command)
    assert (found.node, found.size) == (node, size)


@pytest.mark.parametrize(
    ("config", "flags", "size", "address"),
    [
        ("machine_rank: 1\nmain_process_ip: n0\nmain_process_port: 99\nnum_machines: 3\n", "", 3, "n0:99"),
        ('{"machine_rank": 1, "main_process_ip": null, "num_machines": 3}', "", 3, ""),
        ("machine_rank: 1\nnum_machines: 3\n", "--num_machines 2", 2, ""),
        ("deepspeed_config:\n  deepspeed_multinode_launcher: pdsh\nnum_machines: 3\n", "", 1, ""),
        ("# num_machines: 3\n", "", 1, ""),
    ],
)
def test_accelerates_config_file_is_read(tmp_path, config, flags, size, address):
    (tmp_path / "accelerate").mkdir()
    (file := tmp_path / "accelerate" / "default_config.yaml").write_text(config)
    for environment, named in (({"HF_HOME": str(tmp_path)}, ""), ({}, f"--config_file {file}")):
        found = identity(environment, f"accelerate launch {named} {flags} train.py")
        assert (found.size, found.plan.address) == (size, address)


def test_the_option_overrules_the_launcher():
    assert identity(STEP, nodes=1).size == 1
    first, second = identity({}, "bash launch.sh", nodes=3), identity({}, "bash launch.sh", nodes=3)
    assert (first.size, first.launch, first.job) == (3, second.launch, second.job)
    assert host_of(first.node) == "host" != first.node


@pytest.mark.parametrize("nodes", [None, 1])
def test_requeues_array_tasks_and_steps_are_different_launches(nodes):
    changes = ({}, {"SLURM_RESTART_COUNT": "1"}, {"SLURM_JOB_ID": "42"}, {"SLURM_STEP_ID": "1"})
    assert len({identity(STEP | change, nodes=nodes).launch for change in changes}) == len(changes)


def test_all_tasks_of_a_step_are_one_launch_in_one_folder():
    first, second = identity(STEP), identity(STEP | {"SLURM_PROCID": "0", "SLURMD_NODENAME": "gpu1"})
    assert (first.launch, first.job) == (second.launch, "slurm-41")


def test_the_ranks_and_the_address_are_read_from_inside_a_shell_command():
    line = "cd /src && torchrun --nnodes 4 --nproc_per_node=2 --node-rank 3 --master-addr n0 --master-port 99 t.py"
    assert identify({}, ["bash", "-c", line], "host").plan == Launch((6, 7), "n0:99")


def test_no_name_leads_out_of_the_run_folder():
    found = identity({"PBS_JOBID": "../../etc", "PET_RDZV_ID": "../x", "PET_NNODES": "2"})
    assert "/" not in found.job + found.launch
    assert identity({"PET_RDZV_ID": "..", "PET_NNODES": "2"}).launch.strip(".")
