# /// case
# story = "Polars has started its pool in the parent, and a forked worker then runs a query."
# ranks = 0
# needs = ["polars"]
# causes = ["fork-unsafe"]
# must_say = ["polars \\d"]
# ///
import multiprocessing

import polars


def totals(rows):
    table = polars.DataFrame({"key": [row % 7 for row in range(rows)], "value": range(rows)})
    return len(table.group_by("key").sum().sort("key"))  # blame


totals(1000)
with multiprocessing.get_context("fork").Pool(1) as pool:
    open("onset", "w").close()
    pool.map(totals, [1000])
