# /// case
# story = "A stream cycles over rows that are all too short, inside a training loop with no fixed end."
# ranks = 0
# causes = ["busy-loop"]
# fix_says = "`rows` gives nothing"
# ///
import itertools


def long_rows(rows):
    for row in itertools.cycle(rows):  # blame
        if len(row) >= 128:  # blame
            yield row


open("onset", "w").close()
stream, step = long_rows(["a", "b"]), 0
while step < 10:
    next(stream)
    step += 1
