"""Test hosts in network namespaces of their own, joined by a bridge that is in one too. Nothing reaches the outside."""

import contextlib
import os
import shutil
import subprocess

import pytest


def require(*programs):
    """Skips on a developer's machine that cannot run the test. In CI that is a failure."""
    missing = [program for program in programs if not shutil.which(program)]
    if os.geteuid():
        reason = "it needs root, to make network namespaces"
    elif missing:
        reason = f"it needs {', '.join(missing)}"
    elif subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        reason = "this container may not make namespaces"
    else:
        return
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Network:
    """Hosts node0, node1 and so on, each with an interface eth0."""

    def __init__(self, hosts):
        self._prefix = f"hangdog-{os.urandom(3).hex()}"
        self._switch = f"{self._prefix}-switch"
        self._hosts = hosts

    def __enter__(self):
        require("ip", "nft", "unshare", "nsenter")
        with contextlib.ExitStack() as stack:
            for name in (self._switch, *map(self._namespace, range(self._hosts))):
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
            for host in range(self._hosts):
                own, port = self._namespace(host), f"port{host}"
                ip("-n", self._switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", own)
                ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
                ip("-n", own, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
                ip("-n", own, "link", "set", "eth0", "up")
                ip("-n", own, "link", "set", "lo", "up")
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _namespace(self, host):
        return f"{self._prefix}-{host}"

    @staticmethod
    def address(host):
        return f"192.0.2.{host + 1}"

    def on(self, host, *command, own_shm=False):
        """The command, run on that host. Names resolve from a file alone, so no look-up leaves it."""
        hosts = "127.0.0.1 localhost\\n" + "".join(f"{self.address(n)} node{n}\\n" for n in range(self._hosts))
        setup = (
            f"hostname node{host}; {'mount -t tmpfs none /dev/shm; ' if own_shm else ''}"
            f"files=$(mktemp -d); printf '{hosts}' > $files/hosts; "
            "printf 'hosts: files\\npasswd: files\\ngroup: files\\n' > $files/nsswitch.conf; "
            'for name in hosts nsswitch.conf; do mount --bind $files/$name /etc/$name; done; rm -r $files; exec "$@"'
        )
        inside = ["nsenter", f"--net=/run/netns/{self._namespace(host)}", "unshare", "--uts", "--mount"]
        return [*inside, "sh", "-ec", setup, "sh", *map(str, command)]

    def unplug(self, host):
        """Nothing reaches that host from now on, and nothing leaves it."""
        ip("-n", self._switch, "link", "set", f"port{host}", "down")

    def cut(self, host):
        """Every packet to that host is lost from now on, and nobody is told."""
        rules = "table inet cut { chain input { type filter hook input priority 0; iifname eth0 drop; }; }\n"
        subprocess.run(self.on(host, "nft", "-f", "-"), input=rules, text=True, check=True)
