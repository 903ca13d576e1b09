"""Lets a pytest session that is to be ended fail its stuck test, print its summary and write its reports."""

import contextlib
import signal

import psutil

from ...collect.probe_client.probes import Probes

ANSWER_S = 1.0
WRAP_UP_S = 15.0


def interrupt(probes: Probes) -> list[psutil.Process]:
    """Interrupt each running test, and return the pytest processes that will now wrap up, with xdist's controller."""
    testing = [pid for pid, page in probes.pages.items() if "pytest" in page.notes]
    answers = probes.ask({pid: {"ask": "end_test"} for pid in testing}, ANSWER_S)
    sessions = []
    for pid in (pid for pid, answer in answers.items() if answer and answer.get("ready")):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            process.send_signal(signal.SIGINT)
            sessions += [process, *(each for each in process.parents() if _has_pytest(probes, each.pid))]
    return sessions


def _has_pytest(probes: Probes, pid: int) -> bool:
    return pid in probes.pages and "has_pytest" in probes.pages[pid].notes


def have_ended(sessions: list[psutil.Process]) -> bool:
    with contextlib.suppress(psutil.Error):
        return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in sessions)
    return False
