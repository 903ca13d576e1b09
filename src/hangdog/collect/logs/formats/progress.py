"""Parses the job's own output: its step counters, that it is done, and each rank's pid and GPU."""

import re

from ....model.base import Frame, Stack
from ....model.events import Milestone, ProgressBar, Prompt, Step
from ..job import STAMPS_KEPT, LoggedJob, Parser, ProcessDraft, keep
from ..lines import LogLine, shorten
from ..stamps import Stamp, find_stamp

STEPS_KEPT = 3
SUMMARY_LINES = 12  # that may follow the last exit code in a launcher's summary
SHORTEST_BAR_S = 10
READ = 400  # characters; what the job says of itself stands at the start of a line
_COUNT = r"(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\w.]?\d)(?:\]? ?(?:/|of) {0,8}(\d{1,3}(?:,\d{3}){1,3}|\d{1,12}))?"
_STEP = re.compile(
    rf"(?<![a-z/_-])(?:(?:global|train)[_ ])?(?:step|iter|iteration|it|batch|update)['\"]?[ :=#\[(]{{1,10}}{_COUNT}"
)
_EPOCH = re.compile(rf"(?<![a-z/_-])epoch['\"]?[ :=#\[(]{{1,6}}{_COUNT}")
_FRACTION = re.compile(r"[\[(] {0,8}(\d{1,12})/ {0,8}(\d{1,12})[\])]")
_BAR = re.compile(r"(?:\| {0,8}(\d{1,12})/(\d{1,12})|(?<!\d)(\d{1,12})it) \[\d")
_ANY_BAR = re.compile(
    r"(?P<title>[^|]{0,100}?):? {0,8}(?:\d{1,3}%\|[^|]*\| *(?P<count>[\d.]+\w?)/(?P<total>[\d.]+\w?)"
    r"|[\d.]{1,15} ?[A-Za-z]{1,12}) \[(?P<elapsed>[\d:]{4,9})[<,]"
)
_NOT_TRAINING = re.compile(
    r"load|fetch|map|tokeniz|sanity|generat|resolv|extract|captur|filter|process|scan|cach|sav|pack|format|convert"
)
_TOTAL = re.compile(
    r"(?:total (?:training |train |optimization )?|(?<![a-z_])(?:max|total|num|train)_(?:train_|training_)?)"
    r"(?:steps|iters|iterations)['\"]?[ .:=]{1,60}(\d[\d,]{0,14})(?![.e]?\d)"
)
_RANK = re.compile(
    r"(?<![a-z])(?<!local.)(?<!node.)(?<!lora.)rank[ =:_#]{0,2}(\d{1,7})(?![\d.-]\d)(?: ?(?:/|of) ?(\d{1,7}))?"
)
_WORLD = re.compile(r"world[ _]?size['\"]?[ =:]{1,3}(\d{1,7})|member: \d+/(\d{1,7})|starting with (\d{1,7}) processes")
_PID = re.compile(r"\bpid[ =:]{1,2}(\d{1,9})")
_DEVICE = re.compile(r"\b(?:cuda:|gpu[ =:]{0,2})(\d{1,2})\b")
_HEADING = re.compile(r"\W*(?:[#=*$-]|rank.{0,60}:$|rank \d+(?: \(.*\))?$)")
_DATA_ENDED = re.compile(
    r"(?:loader|dataset|data|iterator|stream|shards?) (?:is |are )?(?:finished|exhausted|ended)"
    r"|(?:out of|end of|no more) (?:data|batches|samples)\b"
)
_STOPPING = re.compile(
    r"keyboard ?interrupt\b|early[ _-]?stop(?:ping|ped)?(?: triggered| at | after |[.!]*$)|stopping (?:early|training)"
    r"|exiting from training"
)
_FINISHED = re.compile(
    r"(?:training|run|job|fit) (?:is |has )?(?:complete|finished|done|ended)|(?:finished|done|completed) training"
    r"|fit` stopped: `max_|^\W*(?:rank\W{0,2}\d+\W+)?(?:all )?(?:finished|done)\W*(?:exiting\W*)?$"
)
# By the Hugging Face Trainer, wandb, LSF, submitit, and the many scripts that descend from torchvision's.
_SUMMED_UP = re.compile(
    r"['\"]train_runtime['\"]: |process to finish\.\.\. \(success\)"
    r"|^successfully completed\.$|job completed successfully|(?:^|\] )training time:? \d[\d:, days]*$"
    r"|(?:^|[\]:|-] )['\"(]*final (?:val|test|eval)\w* (?:metrics|results?|acc\w*|loss|score)\b.{0,3}[:=]"
)
_COMPLAINT = re.compile(r"\.cpp:\d|warning\b|error[:(]")
_DEBUGGER = re.compile(r"> (\S{1,400})\((\d{1,9})\)([\w<>]{1,100})\(\)$")
_QUESTION = re.compile(r"(?i)(?:[\[(]y/n[\])]|enter your choice|api key .{0,80}ctrl\+c to quit)[:? ]{0,3}$")
_DATE = re.compile(r"\s*\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d (?:\w+ )?\d{4}$")


class ProgressParser(Parser):
    TRIGGERS = (
        b"step", b"iter", b"it ", b"it/s", b"s/it", b"batch", b"epoch", b"update", b"loss", b"rank", b"world",
        b"finished", b"complete", b"done", b"exhausted", b"of data", b"pdb", b"()\n", b" 20",
        b"y/n", b"your choice", b"api key", b"train_runtime", b"(success)", b"training time", b"/s]", b"/s,",
        b"s/ ", b"final ", b"interrupt", b"stop", b"exiting",
    )  # fmt: skip
    ROUTINE = True

    def __init__(self, job: LoggedJob) -> None:
        super().__init__(job)
        self._stopped: Stack = ()  # where a debugger last said that it is
        self._counts: dict[str, int] = {}  # the last of each unit
        self._total: int | None = None  # of steps, as the job announced it
        self._left_over: list[tuple[LogLine, ProcessDraft, Step]] = []

    def feed(self, line: LogLine) -> None:
        if line.claimed:
            return
        if _DATE.match(line.text) or (line.stamp and not line.text):  # above nvidia-smi's table, or from `date`
            self.job.note_time(line)
            return
        if stopped := _DEBUGGER.search(line.whole):
            self._stopped = (Frame(shorten(stopped[1]), int(stopped[2]), stopped[3]),)
        text = line.text[:READ].lower()
        if not _COMPLAINT.search(text):
            self._read(line, text)

    def _read(self, line: LogLine, text: str) -> None:
        named = _RANK.search(text) if "rank" in text else None
        owner = self.job.of_rank(int(named[1])) if named and line.rank is None else self.job.of_line(line)
        if found := _TOTAL.search(text):
            self._total = int(found[1].replace(",", ""))
        if line.bar:
            self._bar(line, owner)
        if step := _step(text):
            step.final |= (step.unit, step.count, step.total) == ("step", self._total, None) and step.count > 0
            self._step(line, owner, step)
        elif named:
            self._identity(line, text, owner, named)
        if found := _WORLD.search(text):
            self.job.world(int(found[found.lastindex or 0]))
        self._remark(line, text, owner, stepped=bool(step))

    def _bar(self, line: LogLine, owner: ProcessDraft) -> None:
        if not (found := _ANY_BAR.match(line.text.lstrip())):
            return
        title, parts = shorten(found["title"]), reversed(found["elapsed"].split(":"))
        elapsed_s = sum(int(part or 0) * 60**place for place, part in enumerate(parts))
        if elapsed_s >= SHORTEST_BAR_S:  # A rank that gets past its failed barrier begins the same bar anew.
            bar = ProgressBar(title, elapsed_s, quotes=(line.quote(),))
            bar.full = found["total"] is not None and found["count"] == found["total"]
            bar.may_be_training = not _is_other_work(title.lower())
            self.job.add(bar, "" if bar.may_be_training else title, owner)

    def _remark(self, line: LogLine, text: str, owner: ProcessDraft, stepped: bool) -> None:
        if "(pdb)" in text or "ipdb>" in text:
            self.job.add(Prompt(stack=self._stopped, quotes=(line.quote(),)), owner=owner)
        elif _QUESTION.search(line.text[-READ:]):
            self.job.add(Prompt(debugger=False, quotes=(line.quote(),)), owner=owner)
        elif _DATA_ENDED.search(text):
            self.job.add(Milestone("data-ended", quotes=(line.quote(),)), "data-ended", owner)
        elif _STOPPING.search(text) and not line.mentioned:
            self.job.add(Milestone("stopping", quotes=(line.quote(),)), "stopping", owner)
        elif _SUMMED_UP.search(text) or (not stepped and _FINISHED.search(text)):
            self.job.add(Milestone("finished", quotes=(line.quote(),)), "finished", owner)

    def close(self) -> None:
        if self._left_over and not self.job.file.cancelled:
            self.job.gap("The steps below the failure are older than it: several writers wrote over each other.")

    def _step(self, line: LogLine, owner: ProcessDraft, step: Step) -> None:
        if not self._left_over and not self._is_left_over(line, step):
            self._count(line, owner, step)
            return
        keep(self._left_over, (line, owner, step), STEPS_KEPT)
        if step.final:  # so the job did go on
            while self._left_over:
                self._count(*self._left_over.pop(0))

    def _count(self, line: LogLine, owner: ProcessDraft, step: Step) -> None:
        job, file, stamp = self.job, line.stream.file, _stamp(line, step)
        job.file.cancelled, job.file.cancelled_at = False, None  # if it was, it has been started again
        step.quotes = (line.quote(),)
        if owner.steps and (owner.steps[-1].count, owner.steps[-1].unit) == (step.count, step.unit):
            owner.steps.pop()
        keep(owner.steps, step, STEPS_KEPT)
        job.last_step[file], job.file.complaints = line.number, 0
        self._counts[step.unit] = step.count
        job.later_stamps.pop(file, None)
        job.waited_s.clear()
        if not stamp:
            job.step_stamps.pop(file, None)
        elif (stamps := job.step_stamps.setdefault(file, []))[-1:] != [stamp]:
            keep(stamps, stamp, STAMPS_KEPT)

    def _is_left_over(self, line: LogLine, step: Step) -> bool:
        """Return whether a training-step line after the launcher's final message still belongs to the ended launch.

        That happens when nodes write over each other. A new launch would first print its start-up, and would not be
        ahead of the one that failed.
        """
        file, word = self.job.file, self.job.file.last_word
        if not word or self.job.last_step.get(file.name, 0) > word.number:
            return False
        ahead = step.count > self._counts.get(step.unit, step.count) and line.number - word.number <= SUMMARY_LINES
        stamp, ended = _stamp(line, step), self.job.later_stamps.get(file.name)
        return ahead or bool(stamp and ended and stamp.since(ended) < 0)

    def _identity(self, line: LogLine, text: str, owner: ProcessDraft, named: re.Match[str]) -> None:
        if len(_RANK.findall(text)) > 1:
            return
        self.job.world(int(named[2] or 0))
        pid, device = _PID.search(text), _DEVICE.search(text)
        if pid:
            self.job.of_pid(line, int(pid[1])).rank = owner.rank
        if device:
            owner.device = int(device[1])
        if pid or device or not owner.quotes:
            owner.quotes = [line.quote()]
        if _HEADING.match(text.strip()) and not text.startswith("["):
            self.job.heading = (line, int(named[1]))


def _step(text: str) -> Step | None:
    epoch = _EPOCH.search(text) if "epoch" in text else None
    if bar := _BAR.search(text):
        if _is_other_work(text[: bar.start()]):
            return None
        step = Step(int(bar[1] or bar[3]), int(bar[2]) if bar[2] else None, "bar")
    elif found := _STEP.search(text) or ((epoch or "loss" in text) and _FRACTION.search(text)):
        step = Step(*_counts(found))
    elif epoch:
        step = Step(*_counts(epoch), "epoch")
    else:
        return None
    count, total = _counts(epoch) if epoch else (0, 0)
    step.final = step.count == step.total and count == total
    return step


def _is_other_work(title: str) -> bool:
    return bool(_NOT_TRAINING.search(title)) and not re.search(r"dataloader|epoch|loss", title)


def _stamp(line: LogLine, step: Step) -> Stamp | None:
    return (None if step.unit == "bar" else find_stamp(line.text)) or find_stamp(line.stamp)


def _counts(found: re.Match[str]) -> tuple[int, int | None]:
    return int(found[1].replace(",", "")), int(found[2].replace(",", "")) if found[2] else None
