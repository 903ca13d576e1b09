"""Runs inside every Python process of the job: counts progress, notes events, and answers when asked.

It runs on Python 3.9 and later with the standard library alone, changes nothing that the job computes,
and fails silently. All of it but the plugins loads at start-up, because an import from the helper thread could deadlock
on the job's import locks. For the same reason, and to stay cheap, it imports only built-in modules.
"""

from __future__ import annotations


def start(folder: str) -> bool:
    """Start watching this process for the supervisor that owns `folder`. False if it is gone."""
    from . import lifecycle

    return lifecycle.start(folder)
