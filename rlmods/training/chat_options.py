"""Application of a run's chat options to its tokenizer, before any weights are loaded."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlmods.chat.format import get_chat_format, set_chat_format
from rlmods.config.plugins import PluginLoader
from rlmods.config.schema import Config
from rlmods.models.tokenizer_loading import set_chat_template
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def apply_chat_options(tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    """Set the chat template and the chat format of `tokenizer`, and check `chat_template_kwargs` against them."""
    if config.chat_template:
        set_chat_template(tokenizer, config.chat_template)
    if config.chat_format:
        set_chat_format(tokenizer, _load_chat_format(config.chat_format))
    get_chat_format(tokenizer).check_template_kwargs(config.chat_template_kwargs)


def _load_chat_format(source: str) -> Any:
    if not source.endswith(".json"):
        return PluginLoader().load_component(source)
    try:
        return json.loads(Path(source).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read chat_format={source!r}: {error}") from error
