"""Defines what a framework provides to `--resume`, and the steps with which any training begins and ends."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ....probe import errors, hooks
from ...notices import say
from .. import tracked
from ..components import by_type
from ..components.kinds import Component
from ..load import recognition, resized_state, saved_state
from ..store import states
from ..tracking import exit_hold, identity, training_end


class Framework(NamedTuple):
    """Holds the functions by which one framework takes part in `--resume`. Each is optional.

    `install` hooks its training loop. `unwrap` returns the object to save in place of a wrapper. `claim` removes from
    the job's objects those that only the framework knows how to save, and returns their components. `scaler_of` returns
    the GradScaler that a wrapper uses.
    """

    install: Callable[[], None] = lambda: None
    unwrap: Callable[[Any], Any] = lambda thing: thing
    claim: Callable[[dict[str, Any]], list[Component]] = lambda _objects: []
    scaler_of: Callable[[Any], Any] = lambda _thing: None


known: list[Framework] = []


def unwrapped(objects: dict[str, Any]) -> dict[str, Any]:
    """Return the named objects unwrapped from frameworks' wrappers, without None, and with lists split into items."""
    found, scalers = {}, []
    for name, given in objects.items():
        is_several = isinstance(given, (list, tuple)) and name != "loader"
        for index, thing in enumerate(given if is_several else [given]):
            for framework in known:
                scalers.append(framework.scaler_of(thing))
                thing = framework.unwrap(thing)
            found[f"{name}{index or ''}"] = thing
    for scaler in scalers:
        if scaler is not None and found.get("scaler") is None and all(scaler is not each for each in found.values()):
            found["scaler"] = scaler
    return {name: thing for name, thing in found.items() if thing is not None}


def components_of(objects: dict[str, Any]) -> list[Component]:
    """Return a saver for each of the job's named objects, such as its model, optimizer and loader."""
    objects = unwrapped(objects)
    claimed = [component for framework in known for component in framework.claim(objects)]
    return by_type.components_of(objects, claimed)


def prepare(
    make_components: Callable[[], list[Component]],
) -> tuple[identity.TrainingIdentity, list[Component], saved_state.SavedState | None] | None:
    """Begin a training loop: return its identity, its objects' savers and its newest checkpoint, if there is one.
    Return None without `--resume`, or if the loop is not supported."""
    if not os.environ.get(states.VARIABLE):
        return None
    tracked.close()
    try:
        ordinal, components = identity.next_ordinal(), make_components()
    except NotImplementedError as error:
        say(f"--resume cannot follow this training: {error}")
        return None
    training = recognition.of_handed_over(components, ordinal)
    if not (newest := saved_state.newest(training)):
        return training, components, None
    if len(newest[1]["ranks"]) == training.world:
        return training, components, saved_state.SavedState(*newest, training.rank)
    return training, components, resized_state.ResizedState(*newest, training, components)


def require_release(package: str, oldest: tuple[int, int]) -> None:
    """Raise NotImplementedError if the job has imported a release of this framework that is not supported."""
    release = sys.modules[package].__version__
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < oldest:
        raise NotImplementedError(f"it needs {package} {oldest[0]}.{oldest[1]} or later, and this is {release}")


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method of `owner`, so that `wrapper(original, *args)` is called in its place."""
    stock = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(stock, *args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    hooks.replace(owner, name, method)


def run_loop(loop: Callable[[], Any], has_finished: Callable[[], bool]) -> Any:
    """Run a framework's training loop. If it raises, have the state saved before the framework tears anything down."""
    try:
        result = loop()
        if tracked.current:
            hooks.quietly(training_end.note, tracked.current.identity.number, bool(hooks.quietly(has_finished)))
        return result
    except (Exception, KeyboardInterrupt) as error:
        if tracked.current:
            hooks.quietly(errors.record, "uncaught", error)  # Noted now, it is known to be the first failure.
            hooks.quietly(exit_hold.hold_failure)
        raise
    finally:
        hooks.quietly(exit_hold.await_saving)
        tracked.close()
