"""Keeps the job's secrets out of what we store, print or send. All text from a job or a log passes through here.

A list of what secrets look like always misses the next one, so the rule is the reverse: keep what is plainly harmless,
and mask the rest.

- Of a URL, the scheme, host and port are kept. Of a command, the program is.
- Any other word is kept if it is short, or reads as words, numbers, a file path or an address.
- A short password reads like any word, so a value whose label says that it is secret is masked too.
- In source code nothing marks a secret, as in `login("bob", "swordfish")`. There a string is kept only if its place or
  its text shows it to be harmless. The report's file and line lead the reader to the rest.

What still gets through is a short secret, or one made of words, that a message quotes without a label.
Logs are not trusted, so no pattern searches far ahead without consuming what it passes.
"""

import os
import re
from functools import cache
from itertools import pairwise

from ..probe import wire

HIDDEN = "***"

_URL = re.compile(
    r"""(?P<scheme>(?<=\w)(?<!file):(?://|\\/\\/))(?P<user>[^\s"']{1,512}@)?"""
    r"""(?P<host>\[[\w:.%]*\](?::\d+)?|[\w.-]*(?::\d{1,5}(?!\w))?)(?P<rest>[^\s"']*[^\s"'.,:;)\]>])?"""
)
_MANUALS = ("pytorch.org", "docs.pytorch.org", "docs.python.org", "docs.nvidia.com")  # error messages link to these
_PASSWORD = r"pass(?:w(?:or)?d|[_-]?phrase|code)|(?<![a-z])(?:pwd|pw)|(?<=[a-z][_-])(?<!ward.)pass"
_SECRET = rf"{_PASSWORD}|secret|credentials?|(?:api|access|private|secret|account|auth|licen[cs]e)[ _-]?key"
_TOKEN = r"(?<!pad_)(?<![be]os_)(?<!unk_)token|(?<![a-z])(?:auth|bearer|basic|sig)|signature|session[_-]?id"
_IS = r"""\\?["']?\]? {0,3}(?:==?|=>|:) {0,3}"""
_QUOTE = r"""[rbu]?\\?["']"""
_VALUE = r"""(?:(?<=')[^']+|(?<=")[^"]+|[^\s"'=>\\]\S*)"""
_NO_PLAIN_WORD = r"""(?!(?-i:[A-Za-z][a-z_-]*|and/or|[A-Z]+|[\d.]{1,7})[.,:;)\]`"']*(?:\s|$)|[<(\[`]|\w+[(\[])"""
# Each pair is what stays, and what follows it and is masked whatever it looks like.
_URL_PARTS = (  # of one that lacks its scheme, or its host too
    (r"""(?:\burl:? ["']?|(?-i:GET|POST|PUT|PATCH|HEAD|DELETE) )/""", r"""[^\s"']+"""),
    (r"(?<![\w./-])[\w.-]{1,100}\.(?:com|org|net|io|ai|co)(?::\d{1,5})?/(?<!pytorch\.org/)", r"""[^\s"']+"""),
    (r"\?(?=[\w-]{1,64}=)", r"""[^\s"']+"""),
    (r"(?<![\w./:-])[\w.-]{1,64}:(?!//)", r"""[^\s"']{1,128}(?=@[\w.-])"""),
)
_ARGUMENTS = (  # as `subprocess` quotes them, after an option, in a list that holds one, and of programs that log in
    (r"\bCommand '(?:[\[(][^,]{1,300}, |[^\s'\[(=]{1,200} |\w+=)", r"(?s:.+?)(?=[\])]?' (?:returned|died|timed)|$)"),
    (r"""\b(?:args|argv|cmd|command)(?:=|: )\[["'][^,\]]{1,200}, """, r".+(?=\])|.+"),
    (rf"(?<![\w-])--[\w-]{{1,40}}[= ]{_NO_PLAIN_WORD}(?![-\d/.]|[\w./-]*[./][a-z])", r"""[^\s"'`]+"""),
    (r"""\[(?=["']--?[a-z])|\[["'][^,\]]{1,200}, (?=(?:[^,\]]{0,200}, ){0,8}?["']--?[a-z])""", r".+(?=\])|.+"),
    (r"\b(?:curl|wget|sshpass|mysql\w{0,5}|psql|redis-cli|docker login) (?=-)", r"[^\n`]+"),
)
_LABELLED_VALUES = (  # a word such as "token" also stands in harmless sentences, where a plain word follows it
    (rf"(?<![\w-])--[\w-]{{0,40}}(?:{_SECRET}|token|auth|key)[= ](?:{_QUOTE})?(?!-)", _VALUE),
    (rf"(?:authorization|cookie){_IS}(?:{_QUOTE})?", r"""[^\s"'][^"'\n]*"""),
    (rf"(?:{_SECRET})(?:{_IS}(?:{_QUOTE})?| (?:is |was )?{_QUOTE}| provided: | for \S{{1,64}}: )", _VALUE),
    (rf"(?:{_TOKEN}|(?-i:_KEY))(?:=(?=[\w%+/-]{{8}})|{_IS}{_QUOTE}(?=\w))", _VALUE),
    (rf"(?:{_SECRET}|{_TOKEN})(?:{_IS}| is | was | )(?:{_QUOTE})?{_NO_PLAIN_WORD}(?=\S{{6}})", _VALUE),
    (r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----", r"(?s:.+)"),
)
# Every label holds one of these. Most lines of a log hold none, and are spared the slowest patterns.
_PART_OF_A_LABEL = re.compile("pass|pw|secret|credential|key|token|auth|bearer|basic|sig|session|cookie")

SHORTEST_RANDOM = 16  # characters: container ids and the names of pods and temporary files have fewer
_IN_A_WORD = "[A-Za-z0-9_+/.~!@#$%^&*-]"
_LONG_WORD = re.compile(rf"(?<!{_IN_A_WORD}){_IN_A_WORD}{{{SHORTEST_RANDOM},}}(?<![.!])")
# An address in memory, a GPU's UUID, or a C++ symbol.
_IDENTIFIER = re.compile(r"0x[\da-f]{1,16}\b|^(?:0000|ffff)?[\da-f]{12}\b(?!-)|^(?:GPU|MIG)-[\da-f-]{36}|^_Z[A-Z\d]\w+")
_FILE_PATH = re.compile(r"(?:~|\.\.?|hangdog-runs|/(?:tmp|home|root|dev|proc|run|var|opt|usr|mnt|data|scratch))/")
_ANY_PATH = re.compile(r"/?[a-z._][a-z_-]{2}[a-z\d._-]{0,12}/|.*/[^/]*\.[a-z]\w{0,11}$")
_HASH = re.compile(r"[a-z\d._-]+")  # caches name their folders and files by one
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.I)
_WORD_START = re.compile(r"(?=[A-Z][a-z]{2})")
_LONGER_THAN_A_WORD = re.compile(r"[a-z]{24}|\d{24}|[A-Z][A-Z\d]{19}")
# For each letter, those that commonly follow it. They make up 94% of the pairs in the words of torch's source.
_FOLLOWERS = (
    "a:bcdgiklmnprstuvy b:aeilorsu c:acehiklorstu d:adeilosu e:acdefgilmnpqrstvwx f:aefilortu g:aehinorsu h:aeiort "
    "i:abcdefglmnoprstvz k:eis l:adeilostuy m:abeimopsu n:acdefgiknopstuv o:abcdfgiklmnoprstuvw p:aeiloprstuy q:u "
    "r:acdefgiklmnorstuy s:acehilopstuy t:acehiloprstuy u:abceilmnprst v:aei w:aehior x:ipt y:np z:e"
)
_COMMON_PAIRS = frozenset(row[0] + second for row in _FOLLOWERS.split() for second in row[2:])
_MOST_ODD_PAIRS = 0.35  # of those in a word; a random key has 0.6 to 0.8

_STRING = (
    r"""(?P<prefix>\b(?:(?P<f>[rR]?[fF][rR]?)|[rRbBuU]{1,2}))?(?P<quote>'''|\"\"\"|'|")"""
    r"""(?P<body>(?:(?(f)\{[\w.]{1,80}\["\w{1,80}"\]|(?!))|\\.?|[^\\])*?)(?P<end>(?P=quote)|$)"""
)
_STRING_OR_COMMENT = re.compile(rf"\#.*|{_STRING}")
_FIELD = re.compile(r"((?<!\{)\{[^{}]{1,200}\})")
_NAMES_A_SECRET = re.compile(rf"(?i)(?:{_SECRET}|{_TOKEN}|key)\W{{0,8}}$")
_NUMBER_AS_SECRET = re.compile(rf"(?i)((?:{_PASSWORD}|\bpin|secret)\s?=\s?)\d+")
_BEFORE_A_NAME = re.compile(
    r"(?:[\w\])]\[|\.(?:get|pop|getenv|setdefault)\(|(?:get|has|set)attr\([\w.]+, |(?:add_\w+|record_function)\("
    r"|\b(?:mode|reduction|backend|device|device_type|split|monitor|strategy|precision|desc)=)$"
)
_NAME = re.compile(r"[A-Za-z_./-]{1,40}\d{0,2}")
_BEFORE_A_MESSAGE = re.compile(
    r"(?:\b(?:print|input|phase|log|warn|warning|info|debug|error|exception|critical)|Error|Exception)\($"
)
_HARMLESS_STRING = re.compile(
    r"[\w.-]{0,3}|\W{1,8}|(?:cuda|cpu|xpu|mps)(?::\d*)?|(?:cpu:)?(?:gloo|nccl|mpi)(?:,cuda:nccl)?|env://|localhost"
    r"|spawn|fork|forkserver|file_system|file_descriptor|utf-?8|__main__|train|valid|validation|eval|test|mean|none|loss"
    r"|[\w./*-]*\.(?:pt|pth|ckpt|safetensors|bin|jsonl?|ya?ml|txt|csv|log|lock|npy|npz|h5|parquet|tar|gz|py|sh|mp4)"
    rf"|{_FILE_PATH.pattern}[\w./*-]*"
    r"|[\w ,.()]{0,80}->[\w ,.()]{0,80}"  # the equation of an einsum, or a pattern of einops
    r"|tcp://[\w.-]*:?\d*"
)


def scrub(text: str) -> str:
    """Return a message or a name with `***` in place of everything that could be a secret."""
    for value in _secrets_in_environment():
        text = text.replace(value, HIDDEN)
    text = _URL.sub(_masked_url, text)
    labelled = _LABELLED_VALUES if _PART_OF_A_LABEL.search(text.lower()) else ()
    for kept, masked in (*_ARGUMENTS, *_URL_PARTS, *labelled):
        text = _pattern(kept, masked).sub(rf"\1{HIDDEN}", text)
    return _LONG_WORD.sub(_masked_word, text)


def scrub_source(line: str) -> str:
    """Return a line of Python without its comment, and with `***` in place of each string that could be a secret."""
    return _NUMBER_AS_SECRET.sub(rf"\1{HIDDEN}", _STRING_OR_COMMENT.sub(_masked_string, line)).rstrip()


@cache
def _secrets_in_environment() -> tuple[str, ...]:
    """Return the values of variables such as `HF_TOKEN`, which the job inherits from us."""
    return tuple(wire.secret_values(os.environ))


@cache
def _pattern(kept: str, masked: str) -> re.Pattern[str]:
    return re.compile(f"({kept})(?:{masked})", re.I)


def _masked_url(url: re.Match[str]) -> str:
    rest = url["rest"] or ""
    if rest.strip("/") and url["host"] not in _MANUALS:
        rest = rest[0] + HIDDEN if rest[0] in "/:?" else HIDDEN
    return f"{url['scheme']}{HIDDEN + '@' if url['user'] else ''}{url['host']}{rest}"


def _masked_word(match: re.Match[str]) -> str:
    """Return a long word as it is, or `***` if it looks random. In a path, each name is judged by itself."""
    word = match[0]
    if word.isidentifier() and match.string.startswith("(", match.end()):  # a call, such as cusolverDnSsyevd(...)
        return word
    if not _FILE_PATH.match(word) and not _ANY_PATH.match(word):
        return HIDDEN if _looks_random(word) else word
    *folders, last = word.split("/")
    shown = [name if _HASH.fullmatch(name) or not _looks_random(name) else HIDDEN for name in folders]
    is_file = _FILE_PATH.match(word) or "." in last  # at the end of a URL's path, a hash could be a key
    return "/".join([*shown, last if (is_file and _HASH.fullmatch(last)) or not _looks_random(last) else HIDDEN])


def _looks_random(word: str) -> bool:
    """Return whether a word looks like a secret key: it has a UUID, or much text that is neither words nor numbers."""
    word = _IDENTIFIER.sub("", word)
    odd = [part for part in re.split(r"[_+/.-]", word) if _reads_as_no_word(part)]
    return bool(_UUID.search(word)) or sum(map(len, odd)) >= SHORTEST_RANDOM


def _reads_as_no_word(part: str) -> bool:
    if _LONGER_THAN_A_WORD.search(part):
        return True
    pairs = [a + b for piece in _WORD_START.split(part) for a, b in pairwise(piece)]
    judged = [pair for pair in pairs if not pair.isdigit() and any(map(str.isalnum, pair))]
    odd = [pair for pair in judged if pair.lower() not in _COMMON_PAIRS or (pair[0].islower() and pair[1].isupper())]
    return len(odd) > max(2, _MOST_ODD_PAIRS * len(judged))


def _masked_string(match: re.Match[str]) -> str:
    """Return a matched string literal with possible secrets masked, or "" for a comment. F-string fields are kept."""
    if match["quote"] is None:
        return ""
    before, after = match.string[max(0, match.start() - 80) : match.start()], match.string[match.end() :][:4]
    is_key = after == " in " or (after.startswith(": ") and before.rstrip().endswith(("{", ",")))
    is_name = (is_key or _BEFORE_A_NAME.search(before)) and _NAME.fullmatch(_FIELD.sub("", match["body"]))
    is_shown = is_name or _BEFORE_A_MESSAGE.search(before)

    def text(part: str) -> str:
        is_harmless = _HARMLESS_STRING.fullmatch(part) and not _NAMES_A_SECRET.search(before)
        return scrub(part) if is_shown or is_harmless or not part else HIDDEN

    parts = _FIELD.split(match["body"]) if match["f"] else [match["body"]]
    parts[::2] = map(text, parts[::2])
    parts[1::2] = [re.sub(_STRING, _masked_string, field) for field in parts[1::2]]
    return f"{match['prefix'] or ''}{match['quote']}{''.join(parts)}{match['end']}"
