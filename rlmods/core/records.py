"""The format of saved rollouts: JSON Lines, with one record per row of a batch.

Each record has a `_schema` with one entry per column: its key path, its type ("json", "history", "record" or a dtype),
and for a tensor its shape without the batch dimension.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict
from torch import Tensor
from torch.nn.functional import pad

from rlmods.chat.history import History
from rlmods.chat.images import Image
from rlmods.core.batch import get_leaf_keys, stack_objects
from rlmods.core.token_columns import decode_record, encode_token_values
from rlmods.core.token_records import TokenRecord
from rlmods.utils.atomic_files import atomic_file, write_atomically
from rlmods.utils.format_versions import READABLE_ROLLOUT_FORMATS, ROLLOUT_FORMAT, check_format

type _Column = list[Any]
"""One value per row. The column's entry in `_schema` determines their type."""


def save_batch(batch: TensorDict, path: str | PathLike[str]) -> None:
    """Write a batch as JSON Lines, without its padding.

    Args:
        batch: A batch of any keys.
        path: The output file. Each distinct image is stored once in the directory `images` next to it.
    """
    lines = to_json_lines(batch, partial(_save_image, directory=Path(path).parent))
    write_atomically(Path(path), "\n".join([*lines, ""]))


def load_batch(path: str | PathLike[str]) -> TensorDict:
    """Read a batch from the file `path`, which `save_batch` wrote."""
    with Path(path).open(encoding="utf-8") as file:
        return from_json_lines(list(file), Path(path).parent)


def to_json_lines(batch: TensorDict, encode_image: Callable[[Image], str] = str) -> list[str]:
    """Encode each row as one line of JSON. `encode_image` returns the reference that is stored for an image."""
    records: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    schema = []
    # Text columns come first, for readability.
    for key in sorted(get_leaf_keys(batch), key=lambda key: isinstance(batch.get(key), Tensor)):
        *parents, name = (key,) if isinstance(key, str) else key
        type_name, shape, values = _encode_column(batch.get(key))
        schema.append([[*parents, name], type_name, *shape])
        if shape and not parents and name != "tokens":  # Token ids stay a list, for any JSON reader.
            values = list(map(encode_token_values, values))
        for record, value in zip(records, values, strict=True):
            for parent in parents:
                record = record.setdefault(parent, {})
            record[name] = value
    header = {"_format": ROLLOUT_FORMAT, "_schema": schema}
    encode_object = partial(_encode_object, encode_image=encode_image)
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=encode_object)
    return [encoder.encode(record | header) for record in records]


def from_json_lines(lines: Sequence[str], directory: Path | None = None) -> TensorDict:
    """Invert `to_json_lines`. Image paths are relative to `directory`."""
    records = [json.loads(line) for line in lines]
    batch = TensorDict(batch_size=[len(records)])
    if not records:
        return batch
    check_format("A rollout", records[0].get("_format"), *READABLE_ROLLOUT_FORMATS)
    records = list(map(decode_record, records))
    for key, type_name, *shape in records[0]["_schema"]:
        values = records
        for name in key:
            values = [value[name] for value in values]
        if key == ["images"]:
            images = (tuple(Image(name, directory) for name in names or ()) for names in values)
            batch.set("images", stack_objects(images))
        else:
            batch.set(tuple(key), _decode_column(values, type_name, shape, directory))
    return batch


def _encode_column(column: Tensor | NonTensorStack) -> tuple[str, Sequence[int], _Column]:
    """Return the column's type name, the shape of one row, and each row's value without trailing zeros."""
    if not isinstance(column, Tensor):
        values = column.tolist()
        if any(isinstance(value, TokenRecord) for value in values):
            return "record", (), [value and value.encode() for value in values]
        return "history" if all(isinstance(value, History) for value in values) else "json", (), values
    type_name = str(column.dtype).removeprefix("torch.")
    tensor = column.detach().cpu()
    if tensor.ndim == 1:
        return type_name, (), [None if math.isnan(value) else value for value in tensor.tolist()]
    is_nonzero = tensor.reshape(*tensor.shape[:2], -1).ne(0).any(2)
    lengths = pad(is_nonzero * torch.arange(1, tensor.shape[1] + 1), (0, 1)).amax(1).tolist()
    rows = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return type_name, tensor.shape[1:], [row[:length] for row, length in zip(rows, lengths, strict=True)]


def _decode_column(
    values: _Column, type_name: str, shape: Sequence[int], directory: Path | None
) -> Tensor | NonTensorStack:
    if type_name == "json":
        return stack_objects(values)
    if type_name == "record":
        return stack_objects(value and TokenRecord.decode(value) for value in values)
    if type_name == "history":
        for value in values:
            for message in value["messages"]:
                if "images" in message:
                    message["images"] = [Image(name, directory) for name in message["images"]]
        return stack_objects(History(**value) for value in values)
    column = torch.zeros(len(values), *shape, dtype=getattr(torch, type_name))
    for row_index, value in enumerate(values):
        if not shape:
            column[row_index] = math.nan if value is None else value
        elif value:
            column[row_index, : len(value)] = torch.tensor(value, dtype=column.dtype)
    return column


def _save_image(image: Image, directory: Path) -> str:
    """Write `image` unless it is already stored, and return its path relative to `directory`."""
    relative_path = f"images/{image.digest}.{image.format}"
    if not (directory / relative_path).exists():
        with atomic_file(directory / relative_path) as file:
            file.write_bytes(image.read())
    return relative_path


def _encode_object(value: object, encode_image: Callable[[Image], str]) -> object:
    """Convert a value that `json` cannot serialize."""
    if isinstance(value, Image):
        return encode_image(value)
    if isinstance(value, History):
        kwargs = {"chat_template_kwargs": value.chat_template_kwargs} if value.chat_template_kwargs else {}
        return {"messages": value.messages, "tools": value.tools, **kwargs}
    return value.tolist() if hasattr(value, "tolist") else str(value)  # An array or a scalar of any library.
