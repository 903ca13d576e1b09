"""IPython and notebooks: a cell has no file, so its frames get its number for a name, and the probe gives its text."""

from __future__ import annotations

import sys

from .. import hooks, page, server, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CELLS_KEPT = 2000


def install(shells: Any) -> None:
    compiler = sys.modules["IPython.core.compilerop"].CachingCompiler
    hooks.observe(compiler, "cache", after=lambda file, own, *_: _name(file, own._filename_map[file]))
    running = shells.InteractiveShell._instance  # before hangdog.watch()
    for file, number in list(running.compile._filename_map.items()) if running else ():
        _name(file, number)
    server.handlers["cell"] = _text


def _name(file: str, number: int) -> None:
    stacks.names.pop(file, None)
    stacks.names[file] = f"In[{number}]"
    if len(stacks.names) > CELLS_KEPT:
        del stacks.names[next(iter(stacks.names))]
    if "cells" not in page.notes:
        page.note(cells=True)


def _text(request: wire.Request) -> dict[str, Any]:
    file = next((file for file, name in list(stacks.names.items()) if name == request["name"]), None)
    entry = sys.modules["linecache"].cache.get(file, ())
    return {"text": stacks.text("".join(entry[2])) if len(entry) == 4 else None}
