"""JSON through CPython's C accelerator. Importing `json` imports `re`, which slows the start of every sandbox."""

import _json
from types import SimpleNamespace

from rlmods.envs.rewards.code.codec import Node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Never


def _reject_value(value: object) -> Never:
    raise TypeError(f"A value of type {type(value).__name__} is not a JSON node.")


_DECODER_OPTIONS: Any = SimpleNamespace(
    strict=True,
    object_hook=None,
    object_pairs_hook=None,
    array_hook=None,
    parse_float=float,
    parse_int=int,
    parse_constant=float,
)
_scan = _json.make_scanner(_DECODER_OPTIONS)
_encode = _json.make_encoder(None, _reject_value, _json.encode_basestring_ascii, None, ":", ",", False, False, True)


def format_json(node: Node) -> str:
    return "".join(_encode(node, 0))


def parse_json(text: str) -> Any:
    """Parse the value that `text` starts with. Raise `ValueError` if there is none."""
    try:
        return _scan(text, 0)[0]
    except StopIteration:
        raise ValueError(f"{text!r:.100} is not JSON.") from None
