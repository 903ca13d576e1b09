import json
import logging
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import pytest

from hangdog.model.base import UsageError
from hangdog.model.notices import Notice
from hangdog.model.report import Location, Report
from hangdog.report import notify
from hangdog.report.json import encode
from tests.support.reports import HOSTILE, filled, uneven

SECRET = "s3cr3t-t0ken"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.last = self
        answer = self.server.answers.pop(0) if self.server.answers else 200
        if answer == "trickle":
            while not self.server.over.wait(0.02):
                self.wfile.write(b"H")
            return
        self.send_response(answer, f"about {self.path}")
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def direct_and_impatient(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(notify, "PAUSES_S", (0, 0))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.answers, server.over = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def deliver(url, report=None, events=("hung",), name="job-7", deadline_s=60):
    failures = []
    notifier = notify.Notifier(url, failures.append)
    for event in events:
        notifier.send(event, report or uneven(), name)
    notifier.close(deadline_s)
    assert not any(SECRET in failure or "127.0.0.1" in failure for failure in failures)
    return failures


def test_the_post_is_the_report_with_an_event_and_a_text(server):
    assert deliver(server.url) == []
    (post,) = server.posts
    assert post.pop("text").splitlines() == [
        "hangdog: job-7 is hung [uneven-data]",
        uneven().findings[0].summary,
        "Look at rank 0, train.py:32 in one_epoch",
        f"Fix: {uneven().findings[0].fix}",
    ]
    assert post == json.loads(encode(uneven())) | {"event": "hung"}


def test_every_event_arrives_in_order_even_without_a_finding(server):
    server.answers = [503]
    events = get_args(notify.Event)
    assert deliver(server.url, Report(1, "healthy"), events) == []
    assert [post["event"] for post in server.posts] == [events[0], *events]


def test_a_notice_is_posted_with_its_fields(server):
    notifier = notify.Notifier(server.url, print)
    notice = Notice("non-finite", "NaN.", "Find it.", step=7, locations=[Location("/src/train.py", 3)])
    notifier.send_notice(notice, "job-7")
    notifier.close(60)
    (post,) = server.posts
    assert (post["event"], post["kind"], post["step"]) == ("notice", "non-finite", 7)
    assert post["text"] == "hangdog: job-7 has a notice [non-finite]\nNaN.\nLook at train.py:3\nFind it."


def test_a_login_in_the_url_becomes_a_header(server):
    assert deliver(server.url.replace("//", "//me:p%40ss@")) == []
    assert server.last.headers["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(("scheme", "field"), [("http", "text"), ("json", "message")])
def test_the_jobs_text_calls_nobody(server, scheme, field):
    assert deliver(server.url.replace("http", scheme), filled(HOSTILE), name=HOSTILE) == []
    text = server.posts[0][field]
    assert "!channel" in text
    assert not any(live in text for live in ("<", ">", "@everyone", "\x1b"))


@pytest.mark.parametrize(("code", "attempts"), [(500, 3), (429, 3), (404, 1), (302, 1)])
def test_a_failing_server_is_retried_only_where_that_can_help(server, code, attempts):
    server.answers = [code] * 9
    assert deliver(server.url) == [f"the hung notification was not delivered: the server answered {code}"]
    assert len(server.posts) == attempts


def test_a_server_that_trickles_is_given_up(server, monkeypatch):
    monkeypatch.setattr(notify, "ATTEMPT_S", 0.2)
    server.answers = ["trickle"] * 3
    assert deliver(server.url) == ["the hung notification was not delivered: no answer in 0.2 s"]


def test_a_slow_server_holds_up_neither_send_nor_close(server, monkeypatch):
    monkeypatch.setattr(notify, "ATTEMPT_S", 3600)
    monkeypatch.setattr(notify, "PAUSES_S", ())
    server.answers = ["trickle"]
    assert deliver(server.url, deadline_s=0.3) == ["a notification may be lost: it was still being sent after 0.3 s"]


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_an_absent_server_is_told_without_the_url(scheme, caplog, capfd):
    caplog.set_level(logging.WARNING)
    with socket.socket() as held:  # bound but not listening, so nobody else can have the port
        held.bind(("127.0.0.1", 0))
        (failure,) = deliver(f"{scheme}://127.0.0.1:{held.getsockname()[1]}/{SECRET}")
    assert "not delivered" in failure
    assert caplog.text + "".join(capfd.readouterr()) == ""


@pytest.mark.parametrize(
    "url",
    ["{}", "http:///{}", "https://127.0.0.1:{}/", "http://[{}/", "http://127.0.0.1/a b{}", "nope://{}", "x://\n{}"],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="--notify") as refusal:
        notify.Notifier(url.format(SECRET), print)
    assert SECRET not in f"{refusal.value} {refusal.value.__context__}"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(UsageError, match="pip install apprise"):
        notify.Notifier("json://127.0.0.1/", print)
