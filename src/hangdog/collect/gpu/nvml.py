"""Reads GPUs through NVML in a child process, because a call into a broken driver may never return."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ...model.events import Xid
from ...model.gpus import Gpu, GpuReading

MOST_STARTS = 4
_LONGEST_PACKET = 1 << 16
_DRIVER_SIGNS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")  # the last is WSL's


class _Started(msgspec.Struct, tag="started"):
    count: int
    refusal: str | None = None


class _Identity(msgspec.Struct, tag="identity"):
    gpu: Gpu


class _Sample(msgspec.Struct, tag="sample"):
    number: int
    index: int
    gpu: Gpu | None


class _Gap(msgspec.Struct, tag="gap"):
    text: str


_Message = _Started | _Identity | _Sample | _Gap | Xid
_decode = msgspec.json.Decoder(_Message).decode


def _may_have_driver() -> bool:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return any(map(os.path.exists, [*_DRIVER_SIGNS, *(f"{folder}/libnvidia-ml.so.1" for folder in folders)]))


class _Child:
    """Runs the subprocess that queries NVML. Its exit status is never used, since `hangdog run` reaps every child."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("nvml_child.py")), *sys.path]
        with theirs:
            started = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        started.returncode = 0  # or Popen would later wait on this pid, which by then may be one of the job's
        self.process = psutil.Process(started.pid)

    def ask(self, number: int) -> None:
        with suppress(OSError):  # a full or closed socket shows when we read
            self.socket.send(b"%d" % number, socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> _Message | None:
        """Return the child's next message, or None after `seconds`. Raises EOFError once the child has gone."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        if not poll.poll(max(seconds, 0) * 1000):
            return None
        try:
            packet = self.socket.recv(_LONGEST_PACKET)
        except ConnectionResetError:  # it left a request unread; its last words follow
            packet = self.socket.recv(_LONGEST_PACKET)
        if not packet:
            raise EOFError
        message: _Message = _decode(packet)
        return message

    def end(self) -> None:
        self.socket.close()
        with suppress(psutil.Error):
            self.process.kill()  # psutil checks that the pid is still the same process
            self.process.wait(0.5)  # inside the driver it may not die


class GpuWatcher:
    """Samples this node's GPUs, and collects their Xids from the moment it is made. Any thread may call it."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._starts_left = MOST_STARTS
        self._started: _Started | None = None
        self._number = 0
        self._identities: dict[int | None, Gpu] = {}
        self._xids: dict[tuple[str, int], list[Xid]] = {}
        self._gaps: dict[str, None] = {}  # those that last, in order
        self._start()

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.process.pid if child else None

    def sample(self, deadline_s: float) -> GpuReading:
        """Return fresh values from each GPU. One that does not answer within `deadline_s` is marked `silent`."""
        until = time.monotonic() + deadline_s
        if not self._lock.acquire(timeout=max(deadline_s, 0)):
            return GpuReading(gaps=(f"NVML on {self._node} was still busy with an earlier request.",))
        try:
            if not self._child:
                self._start()
            return self._reading(self._ask(self._child, until) if self._child else {}, deadline_s)
        finally:
            self._lock.release()

    def close(self) -> None:
        self._starts_left = 0
        if child := self._child:
            with suppress(OSError):
                child.socket.shutdown(socket.SHUT_RDWR)  # wakes a `sample` that holds the lock
        with self._lock:
            self._end()

    def _start(self) -> None:
        if self._starts_left > 0 and _may_have_driver():
            self._starts_left -= 1
            self._started = None
            try:
                self._child = _Child()
            except (OSError, psutil.Error) as error:
                self._gaps[f"The process that reads NVML on {self._node} could not start: {error}."] = None

    def _end(self) -> None:
        if self._child:
            self._child.end()
            self._child = None

    def _ask(self, child: _Child, until: float) -> dict[int, Gpu | None]:
        self._number += 1
        child.ask(self._number)
        answers: dict[int, Gpu | None] = {}
        try:
            while not self._started or len(answers) < self._started.count:
                left = until - time.monotonic()
                match child.receive(left) if left > 0 else None:
                    case None:
                        break
                    case _Sample(number, index, gpu) if number == self._number:
                        answers[index] = gpu
                    case message:
                        self._note(message)
        except (EOFError, OSError, msgspec.DecodeError):
            self._gaps[f"The process that reads NVML on {self._node} ended, so Xid errors may have been missed."] = None
            self._end()
        if self._started and not self._started.count:
            self._starts_left = 0
            self._end()
        return answers

    def _note(self, message: _Message) -> None:
        match message:
            case _Started():
                self._started = message
            case _Identity(gpu):
                self._identities[gpu.index] = gpu
            case _Gap(text):
                self._gaps[f"{self._node}: {text}"] = None
            case Xid():
                message.node = self._node
                self._xids.setdefault((message.gpu, message.code), [])[1:] = [message]  # a storm must not fill memory

    def _reading(self, answers: dict[int, Gpu | None], deadline_s: float) -> GpuReading:
        gpus = {index: gpu for index, gpu in answers.items() if gpu}
        gaps = list(self._gaps)
        late = f"did not answer within {deadline_s:.3g} s"
        if self._child and not self._started:
            gaps.append(f"NVML on {self._node} {late}.")
        elif self._child and self._started:
            for index in sorted(set(range(self._started.count)) - answers.keys()):
                gaps.append(f"GPU {index} on {self._node} {late}.")
                if index in self._identities:
                    gpus[index] = msgspec.structs.replace(self._identities[index], silent=True)
        refusal = self._started.refusal if self._started else None
        if refusal:
            gaps.append(f"NVML on {self._node} would not start: {refusal.rstrip('.')}.")
        return GpuReading(
            gpus=tuple(msgspec.structs.replace(gpus[index], node=self._node) for index in sorted(gpus)),
            events=tuple(sorted((xid for kept in self._xids.values() for xid in kept), key=lambda xid: xid.time)),
            gaps=tuple(gaps),
            refusal=refusal,
        )
