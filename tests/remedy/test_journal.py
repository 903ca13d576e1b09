"""A killed rank's journal gives the entries that are whole, and no others."""

from hangdog.remedy.state.store import journal
from hangdog.remedy.state.store.journal import BEGIN, HALF_BYTES, JournalEntry, JournalWriter, TensorLayout


def entry(update, data=b"data"):
    return JournalEntry(BEGIN, update, update, update, data)


def test_entries_stay_until_they_are_dropped_and_their_slots_are_needed(tmp_path):
    writer = JournalWriter(path := str(tmp_path / "journal"))
    for update in range(50):
        writer.put(entry(update, bytes(update * 200)))
    writer.drop("begin-0")
    writer.put(entry(50))
    writer.put(entry(7, b"again"))
    found = journal.read(path)
    assert sorted(each.update for each in found.values()) == list(range(1, 51))
    assert (found["begin-7"].data, found["begin-49"].data) == (b"again", bytes(9800))


def test_an_entry_counts_only_once_the_gpu_has_set_its_flag(tmp_path):
    writer = JournalWriter(path := str(tmp_path / "journal"))
    writer.put(entry(3, b"an earlier one with the same key"))
    memory = writer.memory_at(writer.next_slot + HALF_BYTES, 5)
    writer.put(entry(3), TensorLayout([9], [{"start": 1, "end": 5}]))
    memory[1:5] = b"mean"
    assert not journal.read(path)
    memory[0] = 9
    assert [(item.key, item.chunks) for item in journal.read(path)["begin-3"].tensors] == [("begin-3#0", [b"mean"])]


def test_an_entry_that_a_kill_cut_short_is_left_out(tmp_path):
    writer = JournalWriter(path := str(tmp_path / "journal"))
    writer.put(entry(1))
    writer.put(entry(2))
    writer.memory_at(0, 1)[0] += 5  # A later entry has got as far as its first serial number.
    assert list(journal.read(path)) == ["begin-2"]


def test_a_later_training_sees_nothing_of_an_earlier_one(tmp_path):
    first = JournalWriter(path := str(tmp_path / "journal"))
    first.put(entry(1))
    first.put(entry(2))
    first.close()
    JournalWriter(path).put(entry(9))
    assert list(journal.read(path)) == ["begin-9"]
