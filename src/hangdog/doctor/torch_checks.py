"""Turns the results of the trials in the job's own torch into checks."""

import json
import os
import re
from collections.abc import Mapping

from ..collect.collectives.groups import unseen_in
from ..libraries.nvidia import NO_P2P
from ..model.checks import Check
from .limits import ENLARGE_SHM
from .trials import TrialResults, TrialStep

STUCK_AFTER_S = 8  # each operation takes milliseconds; with less time than this, a busy machine may be to blame

_NAME_PYTHON = "Activate the job's environment, or pass its interpreter as `--python PATH`."
_RUN_AGAIN = "Run `hangdog doctor` again: it is faster once torch's files are cached and the machine is idle."
_PCIE = "On bare metal, see the iommu and acs checks."
_FIXES = {
    "torch": "Reinstall torch in this environment.",
    "loader": f"Workers need shared memory, descriptors and a writable TMPDIR. {ENLARGE_SHM}",
    "gloo": "Check that loopback is up (`ip link set lo up`) and that no firewall rule blocks it.",
    "nccl": f"Run the job with `NCCL_DEBUG=INFO` for the reason. If it hangs: {NO_P2P} {_PCIE}",
    "peer-to-peer": f"{NO_P2P} {_PCIE} Direct copies between GPUs stay unsafe until that is fixed.",
}
_IN_USE = re.compile(r"CUDA.*(out of memory|busy or unavailable)", re.IGNORECASE)


def without_python() -> list[Check]:
    return [Check("torch", "unknown", "There is no Python on PATH, so torch was not tried.", _NAME_PYTHON)]


def judge(trials: TrialResults, env: Mapping[str, str], has_gpus: bool) -> list[Check]:
    torch = trials.steps.get("torch")
    if not torch:
        why = "did not start in time" if trials.cut_at else "could not run the trials, which need Python 3.7 or later"
        return [Check("torch", "unknown", f"{trials.python} {why}.", _NAME_PYTHON, _last_error_line(trials))]
    if torch.state == "skipped":
        return [Check("torch", "unknown", f"{trials.python} has no torch, so none was tried.", _NAME_PYTHON)]
    if torch.state != "passed":
        return [_verdict(torch, trials)]
    checks = [Check("torch", "pass", f"{torch.text} in {trials.python}.")]
    for name in ("openmp", "loader", "gloo", "nccl", "peer-to-peer"):
        step = trials.steps.get(name)
        if step and name == "openmp" and step.state == "passed":
            checks.append(_openmp(step.items, env))
        elif step and step.state == "no-gpu":
            fix = "Check CUDA_VISIBLE_DEVICES, and install a CUDA build of torch that this driver supports."
            checks += [Check(name, "warn", "This machine has GPUs, and torch sees none.", fix)] if has_gpus else []
        elif step or name != "peer-to-peer":  # that one takes two GPUs
            checks.append(_verdict(step or TrialStep(name, "preparing", "starting"), trials))
    return checks + _recorder(trials)


def _recorder(trials: TrialResults) -> list[Check]:
    """Return a check of whether the Flight Recorder captured the test all-reduces, as diagnosing a hang requires."""
    steps = [step for name, step in trials.steps.items() if name.endswith("-recorder")]
    gaps = [gap for step in steps for gap in _unseen(step)]
    if gaps:
        summary = "Some collectives cannot be seen, so a hang in them may be reported only as a stall."
        fix = "Unset TORCH_NCCL_BLOCKING_WAIT and any recorder size of 0; upgrade whichever is older, hangdog or torch."
        return [Check("recorder", "warn", summary, fix, gaps)]
    backends = " and ".join(sorted(step.trial.removesuffix("-recorder") for step in steps))
    return [Check("recorder", "pass", f"The Flight Recorder shows the all-reduce on {backends}.")] if steps else []


def _unseen(step: TrialStep) -> list[str]:
    if step.state != "passed":
        return [f"The groups could not be read: {step.text}"]
    told = json.loads(step.items[0])
    dumps = told["recorders"].items()
    told["recorders"] = {name: dump if isinstance(dump, str) else bytes.fromhex(dump["hex"]) for name, dump in dumps}
    return unseen_in(told)


def _verdict(step: TrialStep, trials: TrialResults) -> Check:
    name, fix = step.trial, _FIXES.get(step.trial, "Reinstall NumPy in this environment.")
    if step.state == "passed":
        return Check(name, "pass", step.text, evidence=step.items)
    if step.state == "skipped":
        return Check(name, "unknown", step.text)
    if step.state == "failed":
        if _IN_USE.search(step.text):
            return Check(name, "unknown", "A GPU is in use.", "Run again when the GPUs are free.", [step.text])
        return Check(name, "fail", step.text, fix)
    if trials.cut_at is None:
        return Check(name, "fail", f"The process died during this step: {step.text}.", fix, _last_error_line(trials))
    waited = trials.cut_at - step.since
    if step.state == "trying" and waited >= STUCK_AFTER_S:
        return Check(name, "fail", f"Stuck for {waited:.0f} s in {step.text}.", fix)
    return Check(name, "unknown", f"Time ran out {waited:.0f} s into this step: {step.text}.", _RUN_AGAIN)


def _last_error_line(trials: TrialResults) -> list[str]:
    return [trials.last_error_line] if trials.last_error_line else []


def _openmp(paths: list[str], env: Mapping[str, str]) -> Check:
    names = [os.path.basename(path) for path in paths]
    fix = "Install torch and NumPy from the same source (all pip or all conda)"
    # Wheels each bring a copy of GNU's runtime, and those get along.
    if len(names) > 1 and not all(name.startswith("libgomp") for name in names):
        summary = f"{len(names)} OpenMP runtimes are loaded together, which can deadlock: {', '.join(names)}."
        return Check("openmp", "warn", summary, f"{fix}, or run `export MKL_THREADING_LAYER=GNU`.", paths)
    if env.get("KMP_DUPLICATE_LIB_OK", "").lower() in ("1", "true", "yes", "on"):
        summary = "KMP_DUPLICATE_LIB_OK hides the error that a second OpenMP runtime would raise."
        return Check("openmp", "warn", summary, f"{fix}, and run `unset KMP_DUPLICATE_LIB_OK`.", paths)
    return Check("openmp", "pass", f"torch and NumPy load {', '.join(names) or 'no OpenMP runtime'}.", evidence=paths)
