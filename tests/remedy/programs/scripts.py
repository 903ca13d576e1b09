"""Runs a whole script of cases/loops in a process of the lab."""

import os
import runpy
import sys


def run(path, attempt, strike="", **variables):
    os.environ.update(HANGDOG_STATE_DIR=os.path.abspath("state"), TORCHELASTIC_RESTART_COUNT=attempt, STRIKE=strike)
    os.environ.update(variables)
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")
