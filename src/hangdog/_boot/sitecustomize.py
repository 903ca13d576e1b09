"""Starts the probe in each Python process of a job, then runs the `sitecustomize` that this one hides.

This file's folder is on the job's PYTHONPATH, and a variable names the supervisor's private folder, which holds the
probe's code. That code may be of another release than this file. This file must parse on any Python, 2.7 included,
hence the type comments.
"""

import gc
import marshal
import os
import sys

FOLDER_VARIABLE = "HANGDOG_PROBE_DIR"
SOURCES = "sources"  # a marshalled dictionary of source code, keyed by relative path
PACKAGE_FILE = "_hangdog/__init__.py"

HERE = os.path.dirname(os.path.abspath(__file__))


def is_private(folder):
    # type: (str) -> bool
    """Return whether this is a folder of the present user's to which nobody else has access, and not a link."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == os.geteuid() and status.st_mode & 0o170777 == 0o040700


def compiled_code(folder):
    # type: (str) -> dict[str, bytes]
    """Return the marshalled code of hangdog's in-job modules in `folder`, by path, compiled once for each Python."""
    cache = os.path.join(folder, sys.implementation.name + "-" + hex(sys.hexversion))
    if not os.path.exists(cache):
        with open(os.path.join(folder, SOURCES), "rb") as file:
            sources = marshal.loads(file.read())
        code = {path: marshal.dumps(compile(text, "<hangdog>/" + path, "exec")) for path, text in sources.items()}
        partial = cache + "." + str(os.getpid())
        with open(partial, "wb") as output:
            marshal.dump(code, output)
        os.replace(partial, cache)
    with open(cache, "rb") as file:
        return dict(marshal.loads(file.read()))


def start_probe(folder):
    # type: (str) -> None
    """Load and start hangdog's monitoring code from `folder`, unless another user could have put it there."""
    if is_private(os.path.dirname(folder)):
        code = compiled_code(folder)
        package = sys.modules["_hangdog"] = type(sys)("_hangdog")
        was_collecting = gc.isenabled()
        gc.disable()  # loading the probe would set off several collections, which find nothing
        try:
            exec(marshal.loads(code[PACKAGE_FILE]), vars(package))
            package.start(folder, code)
        finally:
            if was_collecting:
                gc.enable()


def _in_main_interpreter():
    # type: () -> bool
    """Return whether this is the main interpreter. A subinterpreter is known by how it refuses a signal handler."""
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
    if _in_main_interpreter():  # a subinterpreter that ends with a thread alive aborts
        start_probe(os.environ[FOLDER_VARIABLE])


def _run_next():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    this = sys.modules.pop("sitecustomize", None)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if not str(error).rstrip("'").endswith("named sitecustomize" if sys.version < "3" else "'sitecustomize"):
            raise  # there is one, and this is its own failure
    finally:
        if this is not None:
            sys.modules.setdefault("sitecustomize", this)


if not __name__.startswith("hangdog."):  # hangdog itself imports this file for its functions
    try:
        _start()
    except Exception:
        pass
    _run_next()
