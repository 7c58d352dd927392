"""Detection and redaction of credentials in option values and in free text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import overload
from urllib.parse import unquote

from rlmods.utils.secret_names import has_secret_suffix, is_secret_name

HIDDEN = "<hidden>"

# A password may contain "/" or "@". A port number before "/" is not a password.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]*+:(?!\d++/)[^\s'\"]*|[^\s/]*)(?=@)")
_HTTP_URL = re.compile(r"(?P<origin>(?:http|ws)s?://[^/?#]*+)(?P<path>[^?#]*+)(?P<query>.*)", re.IGNORECASE | re.DOTALL)
_HTTP_URL_IN_TEXT = re.compile(r"(?:http|ws)s?://[^\s'\"]+(?<![.,:;)])", re.IGNORECASE)
_STANDARD_PATH = re.compile(r"(?:/(?:v\d+|api|chat|completions|classify|predict|score|rewards?|get_reward|mcp|sse)?)*")
_RANDOM_STRING = re.compile(r"\b(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z\d]{16,}")
_WELL_KNOWN_SECRET = re.compile(
    r"\b(?P<scheme>Bearer |sk-|[rs]k_(?:live|test)_|hf_|gh[pousr]_|xox[abps]-)"
    r"(?=[\w.+/=-]{0,200}?[\dA-Z])[\w.+/=-]{20,}"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=[\w-]{0,60}?(?:key|token|secret|pass|pw|auth|credential|cookie|sig))
    (?: (?<=[?&#])(?P<parameter>[\w-]++)=
      | --(?P<flag>[\w-]++)(?:=|[ \t]++(?!-))
      | (?P<name>[\w-]++)(?:\\?["'][ \t]*+:[ \t]*+(?=\\?["'\d])|=|[ \t]++=[ \t]++)
      | (?<!\.)(?P<field>\w++-[\w-]++|[^\W_]++_\w++|authorization|password):[ \t]++
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_ASSIGNED_VALUE = re.compile(
    r"""\\"(?P<escaped>[^"\\]*+)|"(?P<double>(?:[^"\\\n]|\\.)*+)|'(?P<single>[^'\n]*+)
    | (?:(?:Basic|Bearer|Token)\ )?(?P<number>\d++(?=[,}]))
    | (?:(?:Basic|Bearer|Token)\ )?(?P<bare><hidden>(?=[,}])|[^\s;&'"=][^\s;&'"]*+)""",
    re.VERBOSE,
)
_AMBIGUOUS_NAMES = ("key", "keys", "pass", "tokens")
"""In prompts and code these are rarely credentials, unlike in a URL's query or on a command line."""
_SIGNATURE_PARAMETER = re.compile(r"(?:.*-)?sig(?:nature)?", re.IGNORECASE)
_FLAG = re.compile(r"--[\w-]+")
_MARKUP_TOKEN = re.compile(r"<[^\s<>]{1,30}>|\[/?[A-Z_]{1,30}\]")
_PLACEHOLDER = re.compile(rf"(?:[-_/?#=]|Bearer ){HIDDEN}")

_MIN_SECRET_LENGTH = 6
"""A shorter value would also match ordinary words of a message."""
_registered_secrets: set[str] = set()


def is_url(value: object) -> bool:
    return isinstance(value, str) and value.lower().startswith(("http://", "https://"))


@overload
def redact_option(value: str, name: str = "") -> str: ...
@overload
def redact_option(value: object, name: str = "") -> object: ...
def redact_option(value: object, name: str = "") -> object:
    """Return `value` with each credential replaced by `HIDDEN`. Mappings and lists are redacted recursively.

    The result depends only on the arguments, and redacting it again does not change it, so configs can be compared.
    """
    if isinstance(value, Mapping):
        return redact_mapping(value, name)
    if isinstance(value, list | tuple):
        return [redact_option(item, item_name) for item_name, item in _iterate_named_items(value, name)]
    if _is_secret(value, name):
        return HIDDEN
    if not isinstance(value, str):
        return value
    return _redact_url(value) if _is_single_url(value) else _redact_patterns(value)


def redact_mapping(options: Mapping[str, object], name: str = "") -> dict[str, object]:
    """Apply `redact_option` to each value of `options`. `name` is the dotted name of the mapping itself."""
    return {key: redact_option(value, f"{name}.{key}") for key, value in options.items()}


def is_redacted(value: object, name: str) -> bool:
    """Return whether `value` has a placeholder from `redact_option`. A `<hidden>` tag in a prompt is not one."""
    return any(
        isinstance(leaf, str) and (_has_placeholder(leaf) or (leaf == HIDDEN and leaf_name != "stop"))
        for leaf_name, leaf in _iterate_leaves(value, name)
    )


def find_secrets(value: object, name: str = "") -> set[str]:
    """Return the credentials in the option `value`, in the forms in which a message or a server may quote them."""
    secrets: set[str] = set()
    for leaf_name, leaf in _iterate_leaves(value, name):
        if _is_secret(leaf, leaf_name):
            secrets |= {str(leaf).strip(), str(leaf).strip().rpartition(" ")[2]}  # Also without "Bearer".
        if isinstance(leaf, str):
            secrets.update(_find_url_secrets(leaf))
            secrets.update(match[0] for match in _WELL_KNOWN_SECRET.finditer(leaf))
            secrets.update(leaf[start:end] for start, end in _find_assigned_secrets(leaf))
    secrets |= set(map(unquote, secrets))
    return {secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH and HIDDEN not in secret}


def register_secrets(value: object, name: str = "") -> None:
    """Make `redact_text` hide the credentials in the option `value` from now on, in this process."""
    _registered_secrets.update(find_secrets(value, name))


def replace_secrets(text: str, secrets: set[str]) -> str:
    """Replace each of `secrets` in `text` with `HIDDEN`, longest first."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def redact_text(text: str) -> str:
    """Hide the registered secrets, the credentials of URLs and well-known key formats in a message or a log."""
    text = _redact_patterns(replace_secrets(text, _registered_secrets))
    return _HTTP_URL_IN_TEXT.sub(lambda url: _redact_quoted_url(url[0]), text)


def _is_secret(value: object, name: str) -> bool:
    if type(value) is int:  # A numeric password is a secret, and a token id, a token count or a flag is not.
        return is_secret_name(name) and not name.lower().endswith(("token", "tokens")) and value > 999
    if not isinstance(value, str) or not value:
        return False
    if name.lower().endswith(("token", "tokens")) and value != HIDDEN and _MARKUP_TOKEN.fullmatch(value):
        return False
    return is_secret_name(name) or (has_secret_suffix(name) and _RANDOM_STRING.fullmatch(value) is not None)


def _has_placeholder(text: str) -> bool:
    if HIDDEN not in text:
        return False
    return bool(_PLACEHOLDER.search(text)) or any(HIDDEN in text[slice(*span)] for span in _find_assigned_secrets(text))


def _find_assigned_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each value that `text` assigns to a secret name, as in JSON, a query or a command line."""
    end = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() < end:
            continue
        match = _ASSIGNED_VALUE.match(text, assignment.end())
        if not match:
            continue
        syntax = assignment.lastgroup or ""
        quoting = match.lastgroup or ""
        name = assignment[syntax]
        value = match[quoting]
        if syntax == "name" and name.lower() in _AMBIGUOUS_NAMES:
            continue
        is_signature = syntax == "parameter" and _SIGNATURE_PARAMETER.fullmatch(name)
        is_token_count = value.isdecimal() and name.lower().endswith(("token", "tokens"))
        if is_signature or (_is_secret(value, name) and not is_token_count):
            start, end = match.span(quoting)
            yield start, end


def _iterate_named_items(items: Sequence[object], name: str) -> Iterator[tuple[str, object]]:
    """Yield the items with their names. In a list of command-line arguments, a value has the name of its flag."""
    previous: object = None
    for item in items:
        is_flag_value = isinstance(previous, str) and _FLAG.fullmatch(previous) and not str(item).startswith("--")
        yield f"{name}.{previous}" if is_flag_value else name, item
        previous = item


def _is_single_url(text: str) -> bool:
    """Return whether `text` is an HTTP or WebSocket URL, and not a prompt or a template that starts with one."""
    return bool(_HTTP_URL.match(text)) and not re.search(r"\s", text.partition("?")[0].rpartition("@")[2].strip())


def _iterate_leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_leaves(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item_name, item in _iterate_named_items(value, name):
            yield from _iterate_leaves(item, item_name)
    else:
        yield name, value


def _split_url(url: str) -> tuple[str, str, str]:
    """Return the origin with its user info hidden, the path, and the query and fragment with their delimiter."""
    match = _HTTP_URL.fullmatch(_USER_INFO.sub(HIDDEN, url, count=1))
    assert match is not None
    return re.sub(r"(?<=://).*(?=@)", HIDDEN, match["origin"], flags=re.DOTALL), match["path"], match["query"]


def _redact_url(url: str) -> str:
    """Redact a URL option. A token in a path has no fixed pattern, so only standard paths like /v1/score are kept."""
    origin, path, query = _split_url(url)
    return origin + (path if _STANDARD_PATH.fullmatch(path) else f"/{HIDDEN}") + (query and query[0] + HIDDEN)


def _redact_quoted_url(url: str) -> str:
    """Redact a URL in a message. It may be a documentation link, so only the random strings in its path are hidden."""
    origin, path, query = _split_url(url)
    return origin + _RANDOM_STRING.sub(HIDDEN, path) + (query and query[0] + HIDDEN)


def _redact_patterns(text: str) -> str:
    text = _USER_INFO.sub(HIDDEN, text)
    bounds = [0, *(offset for span in _find_assigned_secrets(text) for offset in span), len(text)]
    text = HIDDEN.join(text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
    return _WELL_KNOWN_SECRET.sub(lambda match: match["scheme"] + HIDDEN, text)


def _find_url_secrets(text: str) -> Iterator[str]:
    for user_info in _USER_INFO.findall(text):
        yield user_info.split(":", 1)[-1]
    if _is_single_url(text):
        _, path, query = _split_url(text)
        if not _STANDARD_PATH.fullmatch(path):
            yield path
            # A lower-case word, such as "grader", would also match elsewhere in a message.
            yield from (segment for segment in path.split("/") if not re.fullmatch("[a-z]{1,11}", segment))
        yield from (parameter.split("=", 1)[-1] for parameter in re.split("[?#&]", query))
