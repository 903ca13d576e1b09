"""What the modules of `libraries/` make of stacks and commands."""

import pytest
from msgspec.structs import replace

from hangdog import libraries
from hangdog.diagnose import diagnose
from hangdog.libraries.base import Role
from hangdog.model.base import Frame
from tests.support.cases import recorded

SITE = "/venv/lib/python3.11/site-packages/"
BARRIER = Frame(SITE + "torch/distributed/distributed_c10d.py", 1, "barrier")
LAUNCH = Frame(SITE + "deepspeed/launcher/launch.py", 1, "main")


@pytest.mark.parametrize("root", [SITE, "/work/Megatron-LM/", ""], ids=["installed", "a checkout", "cut short"])
def test_megatron_is_known_wherever_it_lies(root):
    script = Frame("/work/Megatron-LM/pretrain_gpt.py", 300, "<module>")
    saving = Frame(root + "megatron/training/checkpointing.py", 700, "save_checkpoint")
    stack = (BARRIER, saving, Frame(root + "megatron/training/training.py", 9, "train"), script)
    evidence = recorded("accelerate-gather-main-only")
    for process in (each for snapshot in evidence.snapshots for each in snapshot.processes if each.rank == 0):
        process.main.stack = stack
        process.memberships = tuple(replace(each, history=None) for each in process.memberships)
        for operation in (each for membership in process.memberships for each in membership.pending):
            operation.stack = stack
    report = diagnose(evidence)
    position = next(each for each in report.positions if each.ranks == [0])
    assert (position.phase, position.call, position.location.file) == ("checkpoint", "save_checkpoint()", script.file)
    assert "each has its own shard" in report.findings[0].fix


def test_an_installed_job_owns_the_package_that_it_is_named_after():
    names = ("tqdm", "fairseq", "fairseq_cli")
    stack = tuple(Frame(f"/venv/site-packages/{name}/main.py", 1, "main") for name in names)
    assert libraries.users(stack) == stack[1:]


def test_a_folder_that_is_only_named_after_a_library_is_the_users():
    assert libraries.is_users("/home/megatron/train.py") and libraries.is_users("/work/deepspeed/train.py")


def test_deepspeeds_launcher_is_one_only_while_it_waits():
    polling = Frame("/usr/lib/python3.11/subprocess.py", 1, "poll")
    assert libraries.role_on((LAUNCH,)) is libraries.role_on((polling, LAUNCH)) is Role.LAUNCHER
    assert libraries.role_on((Frame(LAUNCH.file, 1, "sigkill_handler"), LAUNCH)) is None


@pytest.mark.parametrize(
    ("command", "launches"),
    [
        ("/venv/bin/python /venv/bin/torchrun train.py", True),
        ("python -u -m deepspeed.launcher.launch --world_info=x train.py", True),
        ("mpirun -np 4 python train.py", True),
        ("python train.py deepspeed", False),
    ],
)
def test_a_launcher_is_known_by_its_program(command, launches):
    assert libraries.is_launcher("python", command.split()) == launches


def test_a_zero3_hang_is_proved_under_deepspeeds_launcher_and_told_in_its_words():
    report = diagnose(recorded("deepspeed-zero3-sample-on-rank0"))
    assert report.verdict == "hung"
    assert "ZeRO-3's gathering" in report.findings[0].summary
    assert "every rank must run the same modules" in report.findings[0].fix
