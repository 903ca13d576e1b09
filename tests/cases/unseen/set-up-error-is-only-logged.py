# /// case
# story = "One rank cannot read its settings, logs that and carries on. Later it misses a key."
# ranks = 2
# expect = "crash"
# causes = ["rank-exception"]
# blame_ranks = [1]
# ///
import json
import logging

import torch
import torch.distributed as dist

SETTINGS = {}


def load(text):
    try:
        SETTINGS.update(json.loads(text))
    except ValueError:  # blame
        logging.exception("could not read the settings")
        open("onset", "w").close()


def scaled(value, table):
    return value * table["scale"]


dist.init_process_group("gloo")
load(('{"scale": 2}', '{"scale": ')[dist.get_rank()])
dist.all_reduce(scaled(torch.ones(1), dict(SETTINGS)))
