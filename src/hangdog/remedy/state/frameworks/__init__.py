"""One module for each framework that owns the training loop, or a kind of state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....probe import errors, hooks
from ..tracking import exit_hold, training_end


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(stock, *args)` called in place of a method."""
    stock = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(stock, *args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    hooks.replace(owner, name, method)


def to_the_end(loop: Callable[[], Any], has_finished: Callable[[], bool]) -> Any:
    """Run a framework's loop. If it raises, the state is saved before the framework tears anything down."""
    from .. import tracked

    try:
        result = loop()
        if tracked.current:
            hooks.quietly(training_end.note, tracked.current.training.number, bool(hooks.quietly(has_finished)))
        return result
    except (Exception, KeyboardInterrupt) as error:
        if tracked.current:
            hooks.quietly(errors.record, "uncaught", error)  # now, so that it is known to be the first failure
            hooks.quietly(exit_hold.hold_failure)
        raise
    finally:
        hooks.quietly(exit_hold.await_saving)
        tracked.close()
