"""Follows the resumes that the job's processes report, and ends a job that has found that it must not go on."""

import contextlib
import logging

import msgspec

from ...cluster.coordinator import Abandoned, Coordinator
from ...cluster.messages import End
from ...collect.probe_client.probes import Probes
from ...collect.secrets import scrub
from ...model.status import Resume, merge_resumes
from ..lifecycle import Lifecycle
from ..node import LocalNode
from ..output.messenger import Messenger
from ..output.publisher import Publisher
from ..process.ending import suspend_ranks

log = logging.getLogger(__name__)


class ResumeMonitor:
    """Prints and publishes the resumes of one attempt, and decides to end the job when a process has halted."""

    def __init__(
        self, life: Lifecycle, node: LocalNode, cluster: Coordinator, messenger: Messenger, publisher: Publisher
    ) -> None:
        self._life, self._node, self._cluster = life, node, cluster
        self._messenger, self._publisher = messenger, publisher
        self.resumes: list[Resume] = []
        self.awaits_drill = False  # a process has taken the step of `--drill`

    def tick(self) -> bool:
        """Pass on what the job has reported. Return whether a process has halted, so that nothing must be saved."""
        self.resumes, reason, self.awaits_drill = self._life.ask(_read, self._node.probes)
        if reason and not self._cluster.end:
            self._end_job(f"{reason} The job is ended, and nothing of it is saved or removed.")
        for resume, difference in self._publisher.note_resumes(self.resumes):
            if difference not in reason:
                lead = "another difference" if reason else f"the resume after step {resume.step} is not exact"
                self._say(f"{lead}: {difference}")
        return bool(reason)

    def _end_job(self, text: str) -> None:
        # A rank that saw its peers die would raise, and the job might answer that with a checkpoint.
        self._life.ask(suspend_ranks, self._node.probes)
        if self._cluster.take_turn():
            with contextlib.suppress(Abandoned):
                self._cluster.suspend_others()
            self._cluster.end_turn(End("crashed", text, restart=False, halted=True))
        if self._cluster.end:
            self._messenger.headline = text
            self._say(text)

    def _say(self, text: str) -> None:
        log.info("%s", text)
        self._messenger.say(text)


def _read(probes: Probes) -> tuple[list[Resume], str, bool]:
    """Return the resumes that this node's processes report, why one has halted, and whether one awaits the drill."""
    notes = [page.notes for page in (*probes.departed, *probes.pages.values())]
    resumes = [msgspec.convert(each, Resume) for note in notes for each in note.get("resumes", ())]
    for resume in resumes:
        resume.differences = list(map(scrub, resume.differences))
    reason = next((scrub(note["halted"]) for note in notes if "halted" in note), "")
    return merge_resumes(resumes), reason, any("drill" in note for note in notes)
