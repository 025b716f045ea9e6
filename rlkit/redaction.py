"""Recognises secrets, so that they can be kept out of files, logs and messages.

A secret is a value under a name such as `api_key` or `password`, or a credential inside a text:
in a URL, a connection string, a header or a printed dict.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from operator import is_
from typing import Any

HIDDEN = "<hidden>"
"""Stands where a secret was."""
SHORTEST_DISTINCTIVE = 8
"""A secret of this length is not found elsewhere by chance."""

_KEY_OWNERS = (
    "api|access|secret|private|auth|licen[cs]e|subscription|encryption|signing|client|app|account"
    "|service|ssh|consumer|admin|openai|anthropic|wandb|hf|aws|azure"
)
_TOKEN_OWNERS = "api|access|auth|bearer|refresh|session|security|csrf|hf"
_CREDENTIAL = re.compile(
    rf"pass_?words?(_|$)|passwd|pass_?phrase|apikey|(^|_)(({_KEY_OWNERS})_?keys?"
    rf"|({_TOKEN_OWNERS})_?tokens?|(api|app|client)_?secrets?|authori[sz]ation)(_|$)"
)
_MAYBE_CREDENTIAL = re.compile(
    r"(credentials?|(^|_)(o?auth|bearer|creds|jwt|pwd|pw|webhook)"
    r"|(db|user|admin|root|smtp|proxy|redis|sql)_?pass)$"
)
_ALSO_IN_GAMES = re.compile(r"(token|secrets?|(^|_)cookies?|^auth|^pass)$")
# Facts about a secret, and the tokens of language models and board games.
_HARMLESS = re.compile(
    r"_(file|path|dir|env|var|name|len|length|size|count|type|required|url)$"
    r"|(^|_)(max|min|num|n|use|has|eos|bos|pad|unk|sep|cls|mask|start|stop|end|player)_(\w+_)?"
    r"(tokens?|secrets?|cookies?)$"
)
_LONGEST_NAME = 100
_SIGNS_A_URL = ("key", "sig", "signature", "x-amz-signature", "x-goog-signature")

_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        # A password may hold @ and /, so it runs to the last @. Digits before a path are a port.
        r"://[^\s/:\"']*:(?!\d+[/?#,])((?:(?!://)[^\s\"])+)@(?!sha256:)",
        r"://([^\s/:@\"']{16,})@",
        r"(?<![\w.:/-])(?!mailto:)[^\W\d][\w.-]*:([^\s/:@\"']+)@(?!sha256|\d+(?![\w.]))\w",
        r"\b[Bb]earer +((?=[a-z]*[A-Z\d_-])[\w.~+/=-]{6,})",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)",
        r"(?<![\w-])([sr]k[-_](?:live|test|proj|ant)[-_][\w-]+|AKIA[A-Z\d]{16}|AIza[\w-]{35}"
        r"|(?:sk-|hf_|gh[opsu]_)[A-Za-z\d]{20,}|(?:github_pat_|glpat-|xox[abp]-)[\w-]{20,}"
        r"|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*)",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)",
    )
]
_NAME_IN_TEXT = re.compile(r"(?<![\w-])(?:(--[\w-]++) +(?!-)|([\w-]++)\\?[\"']? *[=:] *)")
_VALUE_IN_TEXT = re.compile(
    r"b?\\?\"([^\"\n]*?)\\?\"|b?'([^'\n]*)'|\{([^}\n]*)|\(([^)\n]*)|\[([^]\n]*)"
    r"|((?:(?:Bearer|Basic|Token) +)?[^\s&;,\"')}\]]+)"
)
_NO_VALUE = re.compile(r"(?i)none|null|true|false|\.\.\.`?|")
_NUMBER = re.compile(r"[-+.\d]+")
_WORD = re.compile(r"[A-Za-z][a-z]{0,11}[.!?]?|[A-Z]{,6}|.{,3}")
_SHORTEST_IN_PROSE = 4
_LEAST_PIN = 1000
_CONTAINERS = (Mapping, list, tuple, set, frozenset)


class _Suspicion(IntEnum):
    """What a name says of the values under it."""

    NONE = 0
    SETTING = 1
    """As `TEXT`, but in what an env reports a plain word is the task's: `secret="crane"`."""
    TEXT = 2
    """A text is a secret, but a number belongs to the task, as in a game's `secret=7`."""
    ALL = 3


def holds_secret(value: Any, name: Any = "", known: Iterable[str] = ()) -> bool:
    """Whether `value`, kept under `name`, has a secret at any depth, or one of those `known`."""
    return bool(find_secrets(value, name, known))


def find_secrets(value: Any, name: Any = "", known: Iterable[str] = ()) -> set[str]:
    """The secrets in `value`, which is kept under `name`. They can be passed on as `known`."""
    search = _Search(known)
    search.hide(value, _suspicion(name))
    return search.found


def hide(value: Any, known: Iterable[str] = ()) -> Any:
    """A text or a tree with `HIDDEN` in place of its secrets, and of those `known`.

    Containers that hold no secret, and objects of other kinds, are returned as they are.
    """
    repeated = (each for each in find_secrets(value) if len(each) >= SHORTEST_DISTINCTIVE)
    return _Search([*known, *repeated]).hide(value, _Suspicion.NONE)


def hide_in_data(value: Any, names: Iterable[str]) -> Any:
    """As `hide`, for one cell of a column such as `info.token`, whose path is `names`.

    A plain word under a name that games also use is kept. With no secret, `value` is returned.
    """
    suspicions = list(map(_suspicion, names))
    inherited = min(max(suspicions, default=_Suspicion.NONE), _Suspicion.TEXT)
    return _Search((), is_data=True).hide(value, max([inherited, *suspicions[-1:]]))


class _Search:
    """One walk through a tree, which adds each secret that it hides to `found`."""

    def __init__(self, known: Iterable[str], is_data: bool = False) -> None:
        self._known, self._is_data = _pattern_of(known) if known else None, is_data
        self.found: set[str] = set()
        self._inside: set[int] = set()

    def hide(self, value: Any, suspicion: _Suspicion) -> Any:
        if isinstance(value, str | bytes | os.PathLike):
            text = os.fsdecode(value)
            if suspicion and text not in ("", HIDDEN) and not self._is_tasks(text, suspicion):
                self.found.add(text)
                self._hide_in_text(text)  # the token of "Bearer TOKEN" may turn up alone
                return HIDDEN
            hidden = self._hide_in_text(text)
            return value if hidden == text else hidden
        if type(value) is int and suspicion is _Suspicion.ALL and value >= _LEAST_PIN:
            self.found.add(str(value))
            return HIDDEN
        if id(value) in self._inside or not isinstance(value, _CONTAINERS):
            return value
        self._inside.add(id(value))
        hidden = self._hide_in_container(value, suspicion)
        self._inside.remove(id(value))
        return hidden

    def _is_tasks(self, text: str, suspicion: _Suspicion) -> bool:
        return self._is_data and suspicion is _Suspicion.SETTING and bool(_WORD.fullmatch(text))

    def _hide_in_container(self, value: Any, suspicion: _Suspicion) -> Any:
        if isinstance(value, Mapping):
            items, inherited = dict(value), min(suspicion, _Suspicion.TEXT)
            keys = [self._hide_in_key(key) for key in items]
            new = [self.hide(item, max(inherited, _suspicion(key))) for key, item in items.items()]
            is_same = all(map(is_, [*keys, *new], [*items, *items.values()]))
            return value if is_same else dict(zip(keys, new, strict=True))
        if suspicion is not _Suspicion.ALL and set(map(type, value)) <= {float, int, bool}:
            return value  # it may be an array of millions
        new, before = [], None
        for item in value:
            # As in ["--token", TOKEN] and ("Authorization", TOKEN), but not ["token", "wall"].
            named = _suspicion(before)
            is_value = named and (str(before)[0] == "-" or (len(value), named) == (2, named.ALL))
            new.append(self.hide(item, max(suspicion, named) if is_value else suspicion))
            before = item
        return value if all(map(is_, new, value)) else new

    def _hide_in_key(self, key: Any) -> Any:
        """A plain name stays, even where someone's password is "password"."""
        is_name = isinstance(key, str) and key.replace("_", "").isalpha()
        return key if is_name else self.hide(key, _Suspicion.NONE)

    def _hide_in_text(self, text: str) -> str:
        found = _spans_in_short(text) if len(text) < 100 else _spans(text)
        spans = [(a, b) for a, b, suspicion in found if not self._is_tasks(text[a:b], suspicion)]
        if self._known is not None:
            spans += (match.span() for match in self._known.finditer(text))
        parts, done = [], 0
        for start, end in sorted(spans):
            if end > done and text[start:end] != HIDDEN:
                self.found.add(text[start:end])
                parts += [text[done:start], HIDDEN] if start >= done else []
                done = end
        return "".join([*parts, text[done:]])


def _spans(text: str) -> tuple[tuple[int, int, _Suspicion], ...]:
    matches = (match for pattern in _IN_TEXT for match in pattern.finditer(text))
    return (*((*match.span(1), _Suspicion.ALL) for match in matches), *_named_values(text))


# Each checkpoint has the same hundreds of names and words.
_spans_in_short = functools.lru_cache(maxsize=4096)(_spans)


def _named_values(text: str) -> Iterator[tuple[int, int, _Suspicion]]:
    """Where the secrets stand in `password=X`, `'api_key': 'X'`, `--token X` and `?sig=X`."""
    done = 0
    for named in _NAME_IN_TEXT.finditer(text):
        if named.end() < done:  # inside a value, which is read once so that the time is linear
            continue
        name = named[1] or named[2]
        signs = name.lower() in _SIGNS_A_URL and text.endswith(("?", "&"), 0, named.start())
        suspicion = _Suspicion.ALL if signs else _suspicion(name)
        if suspicion is _Suspicion.SETTING and text.endswith("/", 0, named.start()):
            continue  # a folder, as in logs/pass=1/a.csv
        if suspicion and (value := _VALUE_IN_TEXT.match(text, named.end())):
            group = value.lastindex or 0
            is_tasks = suspicion is not _Suspicion.ALL and _NUMBER.fullmatch(value[0])
            if not is_tasks and not _NO_VALUE.fullmatch(value[group]):
                done = value.end()
                yield *value.span(group), suspicion


def _suspicion(name: Any) -> _Suspicion:
    return _suspicion_of_text(name[-_LONGEST_NAME:]) if isinstance(name, str) else _Suspicion.NONE


@functools.lru_cache(maxsize=4096)
def _suspicion_of_text(name: str) -> _Suspicion:
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if _HARMLESS.search(words):
        return _Suspicion.NONE
    if _CREDENTIAL.search(words):
        return _Suspicion.ALL
    if _ALSO_IN_GAMES.search(words):
        return _Suspicion.SETTING
    return _Suspicion.TEXT if _MAYBE_CREDENTIAL.search(words) else _Suspicion.NONE


def _pattern_of(known: Iterable[str]) -> re.Pattern[str] | None:
    """A short secret counts only as a whole word, since it may be part of any other."""
    choices = [
        re.escape(each) if len(each) >= SHORTEST_DISTINCTIVE else rf"\b{re.escape(each)}\b"
        for each in sorted(set(known), key=len, reverse=True)
        if len(each) >= _SHORTEST_IN_PROSE
    ]
    return re.compile("|".join(choices)) if choices else None
