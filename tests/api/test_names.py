"""A class name means one thing in the whole package, so a reader or a search needs no import to tell which."""

import ast
from collections import defaultdict
from pathlib import Path

import hangdog

PACKAGE = Path(hangdog.__file__).parent


def test_no_public_class_name_is_used_twice():
    places = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert "Evidence" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
