"""The package `_hangdog` inside the job: it imports the probe and the remedies from memory, and starts them.

`sitecustomize` reads all their code at once. So a late import, such as a plugin's, never opens a path that may have
changed hands since. The code's file names begin with `<`, which coverage tools take for code that has no source.
"""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ModuleSpec: Any = type(sys.__spec__)


class _Importer:
    """A finder and loader for modules whose marshalled code is held in a dictionary, keyed by relative path."""

    def __init__(self, code: dict[str, bytes]) -> None:
        self._code = code

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        stem = name.replace(".", "/")
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if file in self._code:
                return _ModuleSpec(name, self, loader_state=file, is_package=file.endswith("/__init__.py"))
        return None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        code = marshal.loads(self._code[module.__spec__.loader_state])
        module.__file__ = code.co_filename
        exec(code, vars(module))


def start(folder: str, code: dict[str, bytes]) -> None:
    """Start monitoring this process for the supervisor that owns `folder`, and any recovery features in `code`."""
    importer: Any = _Importer(code)
    globals().update(__path__=[], __spec__=importer.find_spec(__name__))
    sys.meta_path.append(importer)
    import _hangdog.probe.lifecycle

    has_remedies = "_hangdog/remedy/__init__.py" in code
    if _hangdog.probe.lifecycle.start(folder, has_remedies) and has_remedies:
        import _hangdog.remedy

        with open(f"{folder}/{_hangdog.probe.wire.REMEDIES}", "rb") as wanted:
            _hangdog.remedy.start(wanted.read().decode().split())
