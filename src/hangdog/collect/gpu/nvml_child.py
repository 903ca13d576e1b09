"""Talks to NVML for `GpuWatcher`. It runs as a script, and imports nothing of ours to stay small.

Any NVML call can block for good. So the main thread makes none: it reads requests, and ends the process when the
socket on its standard input closes. Each GPU has one thread for samples and one for Xids, so that a dead device
hides neither its neighbours nor the Xid that explains it.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

EVENT_WAIT_MS = 10_000
RECOVERY_FIELD = 230
RECOVERY_ADVICE = {
    1: ("fault", "GPU requires a reset"),
    2: ("fault", "node requires a reboot"),
    3: ("degraded", "peer-to-peer traffic must be drained"),
    4: ("degraded", "GPU should be drained and reset"),
    5: ("degraded", "its IMEX domain must be recovered"),
    6: ("fault", "GPU requires a bus reset"),
    7: ("fault", "system requires a reboot"),
}
THROTTLE_REASONS = {0x60: "its temperature", 0x80: "the power brake", 0x08: "a hardware slowdown"}  # by NVML's bits


def send(kind: str, **fields: object) -> None:
    os.write(0, json.dumps({"type": kind, **fields}).encode())  # one packet, so threads cannot interleave


def spawn(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args).start()


class Requests:
    """Tells the GPU-sampling threads the number of the newest request. A delayed thread skips those that it missed."""

    def __init__(self) -> None:
        self._newest = 0
        self._changed = threading.Condition()

    def put(self, number: int) -> None:
        with self._changed:
            self._newest = number
            self._changed.notify_all()

    def after(self, number: int) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._newest > number)
            return self._newest


class NvmlDevice:
    def __init__(self, index: int, driver: str) -> None:
        self._index = index
        self._identity: dict[str, object] = {"uuid": f"unidentified-{index}", "index": index, "driver": driver}
        self._known = False
        self._errors: list[Any] = []

    def serve(self, requests: Requests) -> None:
        send("identity", gpu=self._identity)
        self._open()  # before any request, because Xids from before the registration are lost
        number = 0
        while True:
            number = requests.after(number)
            send("sample", number=number, index=self._index, gpu=self._sample())

    def _ask(self, call: Callable[..., Any], *args: object) -> Any:
        try:
            return call(*args)
        except pynvml.NVMLError as error:
            self._errors.append(error)
            return None

    def _open(self) -> Any:
        self._errors = []
        handle = self._ask(pynvml.nvmlDeviceGetHandleByIndex, self._index)
        if handle is not None and not self._known and (uuid := self._ask(pynvml.nvmlDeviceGetUUID, handle)):
            self._known = True
            pci = self._ask(pynvml.nvmlDeviceGetPciInfo, handle)
            name = self._ask(pynvml.nvmlDeviceGetName, handle)
            self._identity.update(uuid=uuid, name=name or "", bus_id=pci.busId if pci else "")
            send("identity", gpu=self._identity)
            self._register(handle, uuid)
        return handle

    def _register(self, handle: Any, uuid: str) -> None:
        try:
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError as error:
            send("gap", text=f"Xid errors of GPU {self._index} cannot be watched: {error}.")
        else:
            spawn(relay_xids, events, uuid)

    def _sample(self) -> dict[str, object] | None:
        """Return this GPU's current readings, or None if we may not open it because it is another job's."""
        handle = self._open()
        if handle is None:
            error = self._errors[0]
            return None if error.value == pynvml.NVML_ERROR_NO_PERMISSION else {**self._identity, "fault": str(error)}
        gpu = {**self._identity, **self._measure(handle)}
        for error in self._errors:
            # A lost GPU often gives a plain Unknown, but so does one bad sensor on a healthy card.
            mute = error.value == pynvml.NVML_ERROR_UNKNOWN and not gpu.keys() & {"utilisation", "memory_used"}
            if mute or error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
                gpu["fault"] = str(error)
        return gpu

    def _measure(self, handle: Any) -> dict[str, object]:
        found: dict[str, object] = {}
        if rates := self._ask(pynvml.nvmlDeviceGetUtilizationRates, handle):
            found.update(utilisation=rates.gpu, memory_traffic=rates.memory)
        if memory := self._ask(pynvml.nvmlDeviceGetMemoryInfo, handle):
            found.update(memory_used=memory.used, memory_total=memory.total)
        if (milliwatts := self._ask(pynvml.nvmlDeviceGetPowerUsage, handle)) is not None:
            found["power_w"] = milliwatts / 1000
        if milliwatts := self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle):
            found["power_limit_w"] = milliwatts / 1000
        found["clock_mhz"] = self._ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
        found["throttled"] = next((reason for bits, reason in THROTTLE_REASONS.items() if reasons & bits), None)
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        found["uncorrected_ecc"] = self._ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected)
        found["pids"] = [each.pid for each in self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()]
        for field in self._ask(pynvml.nvmlDeviceGetFieldValues, handle, [RECOVERY_FIELD]) or ():
            if field.nvmlReturn == pynvml.NVML_SUCCESS and (action := field.value.uiVal):
                found.update(
                    [RECOVERY_ADVICE.get(action, ("degraded", f"the driver advises recovery action {action}"))]
                )
        return found


def relay_xids(events: Any, uuid: str) -> None:
    while True:
        try:
            send("xid", code=pynvml.nvmlEventSetWait_v2(events, EVENT_WAIT_MS).eventData, gpu=uuid, time=time.time())
        except pynvml.NVMLError:
            time.sleep(0.2)  # on a lost GPU the wait fails at once


def start(requests: Requests) -> None:
    try:
        pynvml.nvmlInit()
        driver, count = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        send("started", count=0, refusal=None if absent else str(error))
        os._exit(0)
    send("started", count=count)
    if not count:
        os._exit(0)
    for index in range(count):
        spawn(NvmlDevice(index, driver).serve, requests)


def main() -> None:
    threading.excepthook = lambda _: os._exit(1)  # or a dead thread would pass for a blocked driver
    requests = Requests()
    spawn(start, requests)
    try:
        while packet := os.read(0, 64):
            requests.put(int(packet))
    finally:
        os._exit(0)


if __name__ == "__main__":
    sys.path += sys.argv[1:]  # the parent's, since we start without `site`
    import pynvml

    main()
