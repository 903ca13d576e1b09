"""Tells the user: on standard error and through --notify. A full pipe or a dead server holds up nobody."""

import contextlib
import logging
import os
import platform
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...model.notices import Notice
from ...model.report import Action, Report
from ...model.units import duration
from ...report import terminal, words

if TYPE_CHECKING:
    from ...report.notify import Event, Notifier
    from ..detect.tracker import Recovery

MOST_WAITING = 100
LAST_WORDS_S, LAST_NOTICE_S = 3.0, 10.0

log = logging.getLogger(__name__)


class Outbox:
    """A queue of callables that run in order on a thread of its own. Failures and overflow are dropped."""

    def __init__(self) -> None:
        self._waiting: queue.Queue[Callable[[], None]] = queue.Queue(MOST_WAITING)
        threading.Thread(target=self._work, daemon=True).start()

    def put(self, action: Callable[[], None]) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(action)

    def drain(self, seconds: float) -> None:
        self.put((done := threading.Event()).set)
        done.wait(seconds)

    def _work(self) -> None:
        while True:
            with contextlib.suppress(Exception):
                self._waiting.get()()


class Messenger:
    """Prints lines and reports on standard error, and sends notifications."""

    def __init__(self, url: str | None, job_name: str) -> None:
        self.headline = ""  # of the latest verdict
        self._job_name = job_name
        self._last_shown: tuple[Report, str] | None = None  # with the path of its page
        self._notifier: Notifier | None = None
        if url:
            from ...report import notify

            self._notifier = notify.Notifier(url, self.say)
        self._said: set[str] = set()
        self._said_action: Action | None = None
        self._outbox = Outbox()
        # Not sys.stderr itself: Python aborts at exit if a daemon thread is blocked inside its buffer.
        self._stream = sys.stderr and os.fdopen(2, "w", encoding=sys.stderr.encoding, errors="replace", closefd=False)

    def say(self, text: str) -> None:
        if stream := self._stream:
            self._outbox.put(lambda: terminal.print_line(text, stream))

    def say_once(self, text: str) -> None:
        if text not in self._said and len(self._said) < MOST_WAITING:
            self._said.add(text)
            self.say(text)

    def tell(self, notice: Notice) -> None:
        self.say(words.notice(notice))
        if self._notifier:
            self._notifier.send_notice(notice, self._job_name)

    def say_action(self, action: Action) -> None:
        """Print an action at once, as no report may follow. One that does follow repeats it only if it failed."""
        self._said_action = action if action.done else None
        self.say(action.text)

    def _unsaid_actions(self, report: Report) -> list[Action]:
        return [action for action in report.actions if action is not self._said_action]

    def note_headline(self, report: Report) -> str:
        self.headline = f"{words.title(report)}: {words.summary(report)}"
        return self.headline

    def show(self, report: Report, incident: Path | None) -> None:
        page = str(incident / "report.html") if incident else ""
        self._last_shown = report, page
        if stream := self._stream:
            unsaid = replace(report, actions=self._unsaid_actions(report))
            self._outbox.put(lambda: terminal.print_report(unsaid, stream, page))

    def announce(self, report: Report, incident: Path | None, shown: bool) -> None:
        """Print a report and send its notification. If it was `shown` already, print only its actions."""
        if not shown:
            self.show(report, incident)
        for action in self._unsaid_actions(report) if shown else ():
            self.say(f"{words.outcome(action)}: {action.text}")
        if report.faulty_nodes:
            self.say(f"faulty nodes: --exclude={','.join(report.faulty_nodes)}")
        if any(action.kind == "give-up" for action in report.actions):
            self.notify("given-up", report)
        elif report.verdict == "hung" or report.verdict == "stalled" or report.verdict == "crashed":
            self.notify(report.verdict, report)

    def say_recovered(self, recovery: "Recovery") -> None:
        """Tell the user that a stalled job is moving again, and that the verdict was wrong if it was `hung`."""
        text = f"the job is moving again, after {duration(recovery.quiet_s)}"
        log.info("%s: %s", text, recovery.what_moved)
        if recovery.report.verdict == "hung" and not recovery.after_timeout:
            page = self._last_shown[1] if self._last_shown else ""
            incident = os.path.dirname(page) or "not stored"
            log.warning("wrong verdict %s; incident %s; %s", words.title(recovery.report), incident, _versions())
            text += (
                ", so the verdict `hung` was wrong, unless someone woke the job from outside. Please report this, with "
                f"hangdog.log from the run folder and the incident ({incident})"
            )
        self.say(text)
        self.notify("recovered", recovery.report)

    def say_why_ended(self) -> None:
        """Repeat the last report's headline, which a launcher's traceback may have pushed off the screen."""
        if self._last_shown and (stream := self._stream):
            report, page = self._last_shown
            self._outbox.put(lambda: terminal.print_reminder(report, stream, page))

    def notify(self, event: "Event", report: Report) -> None:
        if self._notifier:
            self._notifier.send(event, report, self._job_name)

    def close(self) -> None:
        if self._notifier:
            self._notifier.close(LAST_NOTICE_S)
        self._outbox.drain(LAST_WORDS_S)


def _versions() -> str:
    """Return the versions that a bug report needs, of the environment that hangdog itself runs in."""
    from importlib import metadata

    packages = (each for name in ("hangdog", "torch") for each in metadata.distributions(name=name))
    versions = [f"{each.name} {each.version}" for each in packages]
    return ", ".join([*versions, f"Python {platform.python_version()}", f"Linux {platform.release()}"])
