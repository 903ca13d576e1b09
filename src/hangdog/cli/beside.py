"""Runs the supervisor that `hangdog.watch()` starts. It answers with one line, and then closes its output."""

import json
import os
import sys

from .._companion import BAD_OPTION, READY
from ..model.base import UsageError
from ..supervise.process.job import Caller
from ..supervise.supervisor import Supervisor
from .run import read_options


def main() -> None:
    if os.fork():  # so that we are no child of the job, which may wait for all its children
        os._exit(0)
    try:
        options = read_options({"dir": sys.argv[3] or None})
        if options.on_hang == "restart" or options.remedies or options.requeue:
            raise UsageError("restarting, requeueing, healing and rescuing need `hangdog run`")
    except UsageError as error:
        return _answer(f"{BAD_OPTION}{error}")
    try:
        job = Caller(
            int(sys.argv[1]), sys.argv[2] == "interactive", lambda variables: _answer(READY + json.dumps(variables))
        )
        Supervisor(options, job).run()
    except (UsageError, OSError) as error:
        _answer(str(error))


def _answer(line: str) -> None:
    os.write(1, b"\n" + os.fsencode(line) + b"\n")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
