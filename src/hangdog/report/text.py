"""Makes text from the job safe to show: it can move no cursor, set no title and reverse no line."""

import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text as one line, with each control character written as its escape."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
