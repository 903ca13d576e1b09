# /// case
# story = "A stream repeats its shards for ever, and the pattern matched no file."
# ranks = 0
# causes = ["busy-loop"]
# must_say = ["self.shards", "empty list"]
# ///
import glob


class Stream:
    def __init__(self, pattern):
        self.shards = glob.glob(pattern)

    def __iter__(self):
        while True:  # blame
            for shard in self.shards:  # blame
                yield from open(shard)


open("onset", "w").close()
for line in Stream("data/*.txt"):
    print(line)
