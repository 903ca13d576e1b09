"""The text of a notebook's cells, which only the kernel has."""

from .probes import Probes

ANSWER_S = 2.0


def text_of(probes: Probes, file: str) -> str | None:
    """Return the source of a notebook cell named like `In[3]`. None for another file, or if two kernels disagree."""
    if not file.startswith("In["):
        return None
    kernels = [pid for pid, page in probes.pages.items() if "cells" in page.notes]
    answers = probes.ask({pid: {"ask": "cell", "name": file} for pid in kernels}, ANSWER_S)
    texts = {text for answer in answers.values() if answer and (text := answer.get("text"))}
    return texts.pop() if len(texts) == 1 else None
