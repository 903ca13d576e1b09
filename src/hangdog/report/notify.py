"""Tells the user's webhook or chat service, from a thread of its own, so that a slow server delays no remedy.

The URL is a secret. Other code's exceptions and log lines may quote it, so none of their text is ever passed on.
"""

import base64
import contextlib
import logging
import queue
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from ..deadline import BackgroundCall
from ..model.base import UsageError
from ..model.notices import Notice
from ..model.ranks import name_ranks
from ..model.report import Report
from . import words
from .text import printable

Event = Literal["hung", "stalled", "crashed", "recovered", "given-up", "notice"]

ATTEMPT_S = 10.0
PAUSES_S = (1.0, 4.0)  # between attempts
_OPENINGS = {"recovered": "is moving again", "given-up": "has been given up", "crashed": "has crashed"}


class _Message(NamedTuple):
    event: Event
    text: str
    document: dict[str, object]


class _Failure(NamedTuple):
    reason: str
    retry: bool = True


_Sender = Callable[[_Message], _Failure | None]


class Notifier:
    """Sends reports to a webhook or chat service in order, and tells `on_failure` of each one that is lost."""

    def __init__(self, url: str, on_failure: Callable[[str], None]) -> None:
        url = url.strip()
        scheme, separator, _ = url.partition("://")
        if not separator or not url.isprintable():
            raise UsageError("--notify needs a URL, such as https://HOST/PATH or slack://TOKENS")
        self._deliver = _webhook(url) if scheme.lower() in ("http", "https") else _apprise(url)
        self._on_failure = on_failure
        self._messages: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._starting = threading.Lock()

    def send(self, event: Event, report: Report, job_name: str) -> None:
        """Queue a notification and return at once. `recovered` and `given-up` take the hang's or crash's report."""
        self._queue(_Message(event, _text(event, report, job_name), msgspec.to_builtins(report)))

    def send_notice(self, notice: Notice, job_name: str) -> None:
        where = [f"Look at {words.place(at, short=True)}" for at in notice.locations[:1]]
        text = _joined([f"hangdog: {job_name} has a notice [{notice.kind}]", notice.summary, *where, notice.fix])
        self._queue(_Message("notice", text, msgspec.to_builtins(notice)))

    def _queue(self, message: _Message) -> None:
        self._messages.put(message)
        with self._starting:
            if not self._worker:
                self._worker = threading.Thread(target=self._work, name="notify", daemon=True)
                self._worker.start()

    def close(self, deadline_s: float) -> None:
        """Wait at most `deadline_s` for the notifications that are still being sent."""
        if self._worker:
            self._messages.put(None)
            self._worker.join(deadline_s)
            if self._worker.is_alive():
                self._on_failure(f"a notification may be lost: it was still being sent after {deadline_s:g} s")

    def _work(self) -> None:
        while message := self._messages.get():
            failure = self._attempt(message)
            for pause in PAUSES_S:
                if failure and failure.retry:
                    time.sleep(pause)
                    failure = self._attempt(message)
            if failure:
                self._on_failure(f"the {message.event} notification was not delivered: {failure.reason}")

    def _attempt(self, message: _Message) -> _Failure | None:
        """Try once to deliver a message, on a thread: a socket's time-out covers neither DNS nor a slow reply."""
        call = BackgroundCall(self._deliver, message)
        try:
            return call.result(ATTEMPT_S)
        except Exception as error:
            return _Failure(type(error).__name__ if call.done else f"no answer in {ATTEMPT_S:g} s")


def _text(event: Event, report: Report, job_name: str) -> str:
    lines = [f"hangdog: {job_name} {_OPENINGS.get(event, f'is {words.verdict(report)}')}"]
    for finding in report.findings[:1]:
        lines[0] += f" after [{finding.cause}]" if event == "recovered" else f" [{finding.cause}]"
        lines.append(finding.summary)
        if event != "recovered":
            where = [name_ranks(finding.ranks)] if finding.ranks else []
            where += [words.place(at, short=True) for at in finding.locations[:1]]
            lines += [f"Look at {', '.join(where)}" if where else "", finding.fix and f"Fix: {finding.fix}"]
    if report.way_out and event != "recovered":
        lines.append(f"May recover: {report.way_out}")
    lines += [f"{words.outcome(action)}: {action.text}" for action in report.actions[-3:]]
    return _joined(lines)


def _joined(lines: list[str]) -> str:
    # The zero-width space keeps `@everyone` in the job's text from calling everyone.
    return "\n".join(words.clip(printable(line), 500) for line in lines if line).replace("@", "@\u200b")


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. urllib would follow one with a GET, and report success for a message that it dropped."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _webhook(url: str) -> _Sender:
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.hostname and parts.port != 0 and " " not in url and url.isascii()
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("the --notify URL is malformed: check its host and port, and percent-encode odd characters")
    headers = {"Content-Type": "application/json", "User-Agent": "hangdog"}
    if parts.username is not None:
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    def post(message: _Message) -> _Failure | None:
        text = message.text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")  # as Slack asks
        body = msgspec.json.encode({**message.document, "event": message.event, "text": text})
        request = urllib.request.Request(address, body, headers)
        try:
            urllib.request.build_opener(_NoRedirect).open(request, timeout=2 * ATTEMPT_S).close()
        except urllib.error.HTTPError as error:
            with contextlib.closing(error):
                return _Failure(f"the server answered {error.code}", error.code in (408, 429) or error.code >= 500)
        except urllib.error.URLError as error:
            return _Failure(f"could not connect ({type(error.reason).__name__})")
        return None

    return post


def _apprise(url: str) -> _Sender:
    try:
        import apprise
    except ImportError:
        raise UsageError("a --notify URL that is not http(s) needs apprise: pip install apprise") from None
    logging.getLogger("apprise").disabled = True
    services = apprise.Apprise()
    if not services.add(url):
        raise UsageError("apprise does not accept the --notify URL: check its scheme and its form in apprise's manual")

    def notify(message: _Message) -> _Failure | None:
        # apprise's Slack plugin undoes the escaping of <!channel> and of links, so the brackets themselves must go.
        title, _, body = message.text.replace("<", "\u2039").replace(">", "\u203a").partition("\n")
        kinds = {"recovered": apprise.NotifyType.SUCCESS, "notice": apprise.NotifyType.WARNING}
        kind = kinds.get(message.event, apprise.NotifyType.FAILURE)
        sent = services.notify(body or title, title, notify_type=kind, body_format=apprise.NotifyFormat.TEXT)
        return None if sent else _Failure("apprise could not send it")

    return notify
