"""Keeps the job's secrets out of what we store. All text taken from a job or a log passes through here.

In prose, such as a message or a thread's name, a secret is known by its label (`password=`, `--api-key`, a header),
by its own shape (a vendor's prefix, a long random run), or by being the value of a secret-looking variable. In source
code nothing marks one, as in `login("bob", "swordfish")`, so there the rule is reversed: a string is hidden unless
its place or its text shows it to be harmless. The report's file and line lead the reader to the rest.

Hole: a short secret that a message quotes without a label. Every pattern is bounded, since logs are not trusted.
"""

import os
import re
from functools import cache

from ..probe import wire

HIDDEN = "***"

_PASSWORD = r"pass(?:w(?:or)?d|[_-]?phrase|code)|(?<![a-z])(?:pwd|pw|db[_-]?pass)|(?<=[_-])pass"
_KEY = r"token|secret|(?:api|access|private|secret|account|auth)[_-]?key|credentials?|signature|(?<![a-z])auth"
_ASSIGNED = r"""\\?["']?\]?\s{0,3}(?:==?|=>|:)\s{0,3}"""
_QUOTED = r"""(?:(?<=')[^']+|(?<=")[^"]+)"""
_OPENING = r"""[rbu]?\\?["']"""
_NEXT_WORD = r"""(?:[= ]|["'],\s?)["']?"""  # on a command line, or in a list of its words
_VALUE = rf"""(?:{_QUOTED}|[^\s"'&]+)"""
_LIKE_A_KEY = r"(?=[\w%+/.~-]{0,64}\d)(?=\S{8})|(?=[\w%+/.~-]{16})"

# Each is a label, which stays, and what follows it, which is hidden.
_LABELLED = (
    (r"""\bCommand\ '(?:[\[(]'[^']{1,200}',\ |[^\s'\[(]{1,200}\ )""", r".+?(?=[\])]?'\ (?:returned|died|timed)|$)"),
    (rf"(?:{_PASSWORD})(?:{_ASSIGNED}|\ (?:is\ )?){_OPENING}", _QUOTED),
    (rf"(?:{_PASSWORD}){_ASSIGNED}", r"""[^\s"'=>\\]\S*"""),
    (rf"(?:{_PASSWORD})\ (?:is\ |was\ )?(?=\S{{0,64}}\d)", r"\S{6,}"),
    (rf"""(?:{_KEY}|\bkey){_ASSIGNED}{_OPENING}(?=[^"']{{6}})""", _QUOTED),
    (rf"(?:{_KEY}|[?&]key|[?&]sig)=(?=[\w%+/-]{{8}})", _VALUE),
    (rf"""(?:{_KEY})(?:{_ASSIGNED}|\ (?:is\ )?["']?)(?:{_LIKE_A_KEY})""", _VALUE),
    (rf"--[\w-]{{0,30}}(?:{_PASSWORD}|{_KEY}|(?<=-)key){_NEXT_WORD}(?!-)", _VALUE),
    (rf"""(?<![\w-])(?:-u|--user|--proxy-user){_NEXT_WORD}[^\s:"']{{1,64}}:""", r"""[^\s"']+"""),
    (r"\b(?:sshpass|mysql\w{0,5}|docker\ login)\ (?:\S{1,64}\ ){0,8}?(?-i:-p)\ ?", _VALUE),
    (rf"""\b(?:authorization|cookie){_ASSIGNED}["']?(?:(?:basic|bearer|token)\ )?""", r"""[^\s"'][^"']*"""),
    (r"\bbearer\ (?=[\w.+/=-]{12})", _VALUE),
    (r"://[^\s:/@]{0,64}:", r"[^\s/]{1,256}(?=@)"),
    (r"://(?:hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)", r"""[^\s"']+"""),
    (r"-----BEGIN\ [A-Z\ ]{0,30}PRIVATE\ KEY-----", r"(?s:.+)"),
)
_LABELLED_SECRETS = [re.compile(f"({label})(?:{secret})", re.I | re.X) for label, secret in _LABELLED]
# Every label holds one of these. Most lines of a log hold none, and are spared the patterns.
_PART_OF_A_LABEL = re.compile("command '|pass|pw|token|secret|key|credential|sig|auth|-u|mysql|login|cookie|bearer|://")
_VENDORS = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|(?:sk|glpat|pypi)-[\w-]{20,}|(?:gh[pousr]|github_pat|[sr]k_live|wandb_v1)_\w{20,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|eyJ[\w-]{8,}\.[\w.-]{8,})"
)
_LONG_RUN = re.compile(r"(?<![\w+/])[\w+/]{20,}")
_HEX = re.compile(r"[0-9a-f]{32}", re.I)
_CHANGE_OF_KIND = re.compile(r"(?=(?:[a-z][A-Z0-9]|[A-Z][0-9]|[0-9][A-Za-z])(?![a-z]{3}))")
_RANDOM_SHARE = 0.2  # of its characters at which a run changes kind, other than to start a word: 0.5 in a random key

_STRING_OR_COMMENT = re.compile(
    r"""\#.*|(?P<prefix>\b[rRbBuUfF]{1,2})?(?P<quote>'''|\"\"\"|'|")(?P<body>(?:\\.?|[^\\])*?)(?P<end>(?P=quote)|$)"""
)
_FIELD = re.compile(r"""(\{[\w.()\[\]!:, ]{1,80}\})""")
_NAMES_A_SECRET = re.compile(rf"(?i)(?:{_PASSWORD}|{_KEY}|key)\W{{0,8}}$")
_NUMBER_AS_SECRET = re.compile(rf"(?i)((?:{_PASSWORD}|\bpin|secret)\s?=\s?)\d+")
_BEFORE_A_KEY = re.compile(r"(?:[\w\])]\[|\.(?:get|pop|getenv|setdefault)\(|(?:get|has)attr\([\w.]+, )$")
_BEFORE_A_MESSAGE = re.compile(
    r"(?:\b(?:print|input|phase|warn|warning|info|debug|error|exception|critical)|(?:Error|Exception))\($"
)
_HARMLESS = re.compile(
    r"[\w.-]{0,3}|\W{1,8}|(?:cuda|cpu|xpu|mps)(?::\d*)?|(?:cpu:)?(?:gloo|nccl|mpi)(?:,cuda:nccl)?|env://|localhost"
    r"|spawn|fork|forkserver|file_system|file_descriptor|utf-?8|__main__|train|valid|validation|eval|test|mean|none"
    r"|[\w./*-]*\.(?:pt|pth|ckpt|safetensors|bin|jsonl?|ya?ml|txt|csv|log|lock|npy|npz|h5|parquet|tar|gz|py|sh|mp4)"
)


def scrub(text: str) -> str:
    """Prose with everything hidden that looks like a secret."""
    for value in _known():
        text = text.replace(value, HIDDEN)
    if _PART_OF_A_LABEL.search(text.lower()):
        for pattern in _LABELLED_SECRETS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    return _LONG_RUN.sub(_unless_random, _VENDORS.sub(HIDDEN, text))


def scrub_source(line: str) -> str:
    """A line of Python without its comment, and with each string hidden that could be a secret."""
    return _NUMBER_AS_SECRET.sub(rf"\1{HIDDEN}", _STRING_OR_COMMENT.sub(_shown_string, line)).rstrip()


@cache
def _known() -> tuple[str, ...]:
    """The values of secret-looking variables, which the job inherits from us."""
    return tuple(wire.secret_values(os.environ))


def _unless_random(match: re.Match[str]) -> str:
    run = match[0]
    if run.startswith(("_Z", "0x")):  # a C++ symbol, an address
        return run
    in_url = "://" in match.string[max(0, match.start() - 200) : match.start() + 2].rpartition(" ")[2]
    if run.startswith("/") and not in_url:  # a path, in which a hash names a cache
        return run
    longest = max(re.split("[_/+]", run), key=len)
    mixed = len(_CHANGE_OF_KIND.findall(run)) >= _RANDOM_SHARE * len(run) and any(map(str.isdigit, run))
    return HIDDEN if _HEX.search(run) or (mixed and len(longest) >= 12) else run


def _shown_string(match: re.Match[str]) -> str:
    if match["quote"] is None:
        return ""
    prefix, body = match["prefix"] or "", match["body"]
    before, after = match.string[max(0, match.start() - 80) : match.start()], match.string[match.end() :][:2]
    is_key = _BEFORE_A_KEY.search(before) or (after == ": " and before.rstrip().endswith(("{", ",")))
    if _BEFORE_A_MESSAGE.search(before) or (is_key and re.fullmatch(r"[A-Za-z_./-]{1,40}\d{0,2}", body)):
        body = scrub(body)
    else:
        labelled = _NAMES_A_SECRET.search(before)
        parts = _FIELD.split(body) if "f" in prefix.lower() else [body]
        parts[::2] = [
            part if not part or (not labelled and _HARMLESS.fullmatch(part) and scrub(part) == part) else HIDDEN
            for part in parts[::2]
        ]
        body = "".join(parts)
    return f"{prefix}{match['quote']}{body}{match['end']}"
