"""Evidence of earlier editions, as it was recorded then. Each file is named EDITION-CASE. Never record one again."""

import gzip
import json
from pathlib import Path

import msgspec
import pytest

from hangdog.diagnose import diagnose
from hangdog.model.evidence import decode_evidence
from tests.support.cases import case_named


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("editions").iterdir()), ids=lambda path: path.name)
def test_it_still_gives_the_known_answer(path):
    edition, _, name = path.name.removesuffix(".json.gz").partition("-")
    stored = gzip.decompress(path.read_bytes())
    assert json.loads(stored).get("edition", 1) == int(edition)
    assert case_named(name).faults(msgspec.to_builtins(diagnose(decode_evidence(stored, name)))) == []
