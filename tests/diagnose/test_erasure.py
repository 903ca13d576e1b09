"""Whatever is missing from the evidence of a healthy job, it is never called hung, nor newly likely hung."""

import random
import re

import msgspec
import pytest

from hangdog.diagnose import diagnose
from hangdog.model.evidence import Evidence
from hangdog.model.threads import Reach
from tests.support.cases import RECORDED, all_cases, recorded

pytestmark = pytest.mark.sampled

HEALTHY = sorted(path.name.removesuffix(".json.gz") for path in RECORDED.glob("*healthy*.json.gz"))
CASES = all_cases()
MIXTURES = 25
FOLDERS = ["aim", "wandb", "torch", "tqdm", "megatron/core", "lib/python3.11", "site-packages/mlflow/env", "bin"]

# What is read in one piece, and so is never there in part: a search's result, the object of a wait, a descriptor.
WHOLE = (
    "Reach",
    "Descriptor",
    "Lock",
    "Signal",
    "Joined",
    "Child",
    "Polled",
    "Fetch",
    "Call",
    "Handle",
    "Hold",
    "Results",
)
# A recorder that gave nothing leaves a membership that says so.
UNRECORDED = {"pending": (), "finished": (), "issuers": (), "recorded": False}
# A futex's deadline that could not be read is stored as one that is due.
UNREAD = dict.fromkeys(UNRECORDED, UNRECORDED) | {"time_left_s": {"time_left_s": 0}}


def losses(value):
    """Each way to lose a fact: a record, and the values that its fields would then have."""
    if isinstance(value, msgspec.Struct) and not value.__struct_config__.frozen and type(value).__name__ not in WHOLE:
        for field in msgspec.structs.fields(type(value)):
            inner = getattr(value, field.name)
            yield from losses(inner)
            yield from ((value, change) for change in changes(field, inner))
    elif isinstance(value, tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from losses(inner)


def changes(field, value):
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if field.required or value == default:
        return
    yield UNREAD.get(field.name, {field.name: default})
    if isinstance(value, Reach):
        yield {field.name: Reach(complete=False)}
    if field.name == "stack":
        yield from ({"stack": value[:keep]} for keep in {1, 2, len(value) // 2} if 0 < keep < len(value))


def fools_a_guess(name):
    """Whether the job is likely hung even with all its evidence, so that only a false proof could be worse."""
    return any(case.name == name and case.truth.get("fools_a_guess") for case in CASES)


def is_called_hung(evidence, lost, may_be_likely=False):
    before = [(record, {name: getattr(record, name) for name in change}) for record, change in lost]
    try:
        apply(lost)
        report = diagnose(evidence)
    finally:
        apply(before[::-1])
    return report.verdict == "hung" or (report.likely_hung and not may_be_likely)


def apply(lost):
    for record, change in lost:
        for name, value in change.items():
            setattr(record, name, value)


def kinds_of_loss(evidence):
    """The same fact lost wherever it occurs, and in each thread or process alone, in all looks at once."""
    kinds = {}
    for record, change in losses(evidence):
        kind = (type(record).__name__, *change, repr(change) if "stack" not in change else len(change["stack"]))
        kinds.setdefault(kind, []).append((record, change))
        if owner := getattr(record, "tid", None) or getattr(record, "pid", None):
            kinds.setdefault((*kind, owner), []).append((record, change))
    return kinds


@pytest.mark.parametrize("name", HEALTHY)
def test_no_lost_fact_makes_a_healthy_job_hung(name):
    evidence, is_fooled = recorded(name), fools_a_guess(name)
    kinds = kinds_of_loss(evidence)
    assert len(kinds) > 20
    assert [kind for kind, lost in kinds.items() if is_called_hung(evidence, lost, is_fooled)] == []
    choose = random.Random(name)
    for _ in range(MIXTURES):
        mixture = choose.sample(list(kinds), choose.randint(2, 8))
        assert not is_called_hung(evidence, [each for kind in mixture for each in kinds[kind]], is_fooled), mixture


@pytest.mark.parametrize("name", HEALTHY)
def test_no_folder_above_the_code_makes_a_healthy_job_hung(name):
    text = msgspec.json.encode(recorded(name)).decode()
    for folder in FOLDERS:
        moved = re.sub(r'"/(?=job/|venv/|usr/)', f'"/home/{folder}/', text)
        assert moved != text
        assert not is_called_hung(msgspec.json.decode(moved, type=Evidence), [], fools_a_guess(name)), folder


def test_the_same_losses_take_a_proof_away():
    evidence = recorded("noisy-rank0-reduce-with-sidecar")
    kinds = kinds_of_loss(evidence)
    assert is_called_hung(evidence, [])
    for record, change in [("Thread", {"reach": None}), ("Process", {"alarm": None}), ("Process", {"callbacks": None})]:
        assert not is_called_hung(evidence, kinds[(record, *change, repr(change))]), change
