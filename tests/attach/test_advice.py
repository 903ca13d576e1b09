"""What to do about a denied ptrace, in made-up settings."""

import pytest

from hangdog.collect.attach.ptrace import advice
from tests.support.machine import write_tree

YAMA = "proc/sys/kernel/yama/ptrace_scope"


def us(uid=1000, capabilities="0", seccomp=0):
    return {"proc/self/status": f"Uid:\t{uid}\nCapEff:\t{capabilities}\nSeccomp:\t{seccomp}"}


@pytest.mark.parametrize(
    ("files", "pod", "words"),
    [
        (us() | {YAMA: 1}, False, "ptrace_scope is 1, so run `sudo"),
        (us(0, "1ffffffffff") | {YAMA: 3}, False, "until a reboot"),
        (us(1001), False, "another user"),
        (us(0, "a80425fb", 2) | {".dockerenv": ""}, False, "docker exec --privileged"),
        (us(0, "a80425fb"), True, "kubectl debug"),
        (us(0, "1ffffffffff", 2), False, "seccomp"),
    ],
)
def test_the_advice_fits_the_setting(tmp_path, monkeypatch, files, pod, words):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster")
    assert words in advice(7, write_tree(tmp_path, files | {"proc/7/status": "Uid:\t1000"}))
