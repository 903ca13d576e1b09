"""Runs inside every Python process of the job: counts progress, notes events, and answers when asked.

It runs on Python 3.9 and later with the standard library alone, changes nothing that the job computes,
and fails silently. All of it but the plugins loads at start-up, because an import from its thread could deadlock
on the job's import locks. For the same reason, and to stay cheap, it imports only built-in modules.
"""
