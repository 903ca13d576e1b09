"""The text of a notebook's cells, which only the kernel has."""

from .probes import Probes

ANSWER_S = 2.0


def text_of(probes: Probes, file: str) -> str | None:
    """None for any other file, and where two kernels have different cells of that name."""
    if not file.startswith("In["):
        return None
    kernels = [pid for pid, page in probes.pages.items() if "cells" in page.notes]
    answers = probes.ask({pid: {"ask": "cell", "name": file} for pid in kernels}, ANSWER_S)
    texts = {text for answer in answers.values() if answer and (text := answer.get("text"))}
    return texts.pop() if len(texts) == 1 else None
