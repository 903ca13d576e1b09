"""Starts the probe in each Python process of a job, then runs the `sitecustomize` that this one hides.

The supervisor copies this file, and the probe as the package `_hangdog`, to a folder that it puts on
PYTHONPATH. It must parse on any Python, 2.7 included, hence the type comments.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _in_main_interpreter():
    # type: () -> bool
    """Only there may a handler be set. Python tests that before the kernel refuses one for SIGKILL."""
    signal = __import__("_signal")
    try:
        signal.signal(signal.SIGKILL, signal.SIG_DFL)
    except ValueError:
        return False
    except OSError:
        pass
    return True


def _start():
    # type: () -> None
    if sys.version_info[:2] < (3, 9) or os.environ.get("HANGDOG_DISABLE") or "_hangdog" in sys.modules:
        return
    if not _in_main_interpreter():
        return  # the process has its probe, and a subinterpreter that ends with a thread alive aborts
    setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = False  # the folder is ours, and compiling in every process would be slow
    try:
        import _hangdog.probe

        remedies = os.path.join(_HERE, "_hangdog", "remedies")
        if _hangdog.probe.start(os.path.dirname(_HERE)) and os.path.exists(remedies):
            import _hangdog.remedy

            with open(remedies, "rb") as wanted:
                _hangdog.remedy.start(wanted.read().decode().split())
    finally:
        sys.dont_write_bytecode = setting


def _run_next():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize", None)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if not str(error).rstrip("'").endswith("named sitecustomize" if sys.version < "3" else "'sitecustomize"):
            raise  # there is one, and this is its own failure
    finally:
        if this is not None:
            sys.modules.setdefault("sitecustomize", this)


try:
    _start()
except Exception:
    pass
_run_next()
