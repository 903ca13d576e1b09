"""pytest: which test runs, each of its stages as progress, and an end that keeps the summary and the reports."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]

from .. import hooks, page, plugins, progress, server, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ENDED = "hangdog ended the run, since this test did not go on"

_item: Any = None
_is_ending = False


def install(runner: Any) -> None:
    hooks.observe(runner, "call_and_report", _stage_begins, _stage_ends)
    run = runner.CallInfo.from_call.__func__

    def from_call(kind: Any, func: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run(kind, _failing_at_the_end(func), *args, **kwargs)

    runner.CallInfo.from_call = classmethod(hooks.disguise(from_call, run))
    plugins.facts["test"] = lambda _: stacks.text(_item.nodeid) if _item and "pytest" in page.notes else None
    server.handlers["end_test"] = _expect_interrupt
    page.note(has_pytest=True)


def _stage_begins(item: Any, *_: object) -> None:
    global _item
    _item = item
    if "pytest" not in page.notes:
        page.note(pytest=True)


def _stage_ends(*_: object) -> None:
    global _item
    _item = None
    progress.mark()


def _expect_interrupt(_request: wire.Request) -> dict[str, Any]:
    """Prepare for the supervisor's SIGINT, and answer whether it will fail the running test and stop the session."""
    global _is_ending
    _is_ending = _item is not None and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
    return {"ready": _is_ending}


def _failing_at_the_end(stage: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a test's setup, call or teardown so that hangdog's SIGINT fails the test, which pytest would leave out."""

    def guarded() -> Any:
        __tracebackhide__ = True
        try:
            return stage()
        except KeyboardInterrupt as interrupt:
            if not (_is_ending and _item):
                raise
            _item.session.shouldstop = ENDED
            raise TimeoutError(ENDED).with_traceback(interrupt.__traceback__) from None

    return guarded
