# /// case
# story = "A second connection waits to write to a database in which the first has not committed."
# ranks = 0
# causes = ["blocked-io"]
# fix_says = "commit"
# ///
import sqlite3

study, results = sqlite3.connect("trials.db"), sqlite3.connect("trials.db", timeout=1e6)
study.execute("create table trials(loss)")
study.execute("insert into trials values(1)")
open("onset", "w").close()
results.execute("insert into trials values(2)")  # blame
