"""Images in chat messages, and their placeholder tokens in a vision-language model's prompt."""

import base64
import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from PIL import ImageOps

from rlmods.utils.credentials import is_url
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

MAX_PIXELS = 64_000_000
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
_IMAGE_TOKENIZER_ATTRIBUTE = "rlmods_image_tokenizer"


class Image:
    """An image in a chat message. A file is read on demand, and two images are equal if their bytes are.

    `str(image)` is the path or a `data:` URI, from which the constructor restores the image.

    Args:
        source: A path, a `data:` URI, the bytes of an image file, a PIL image, another `Image`, or a cell of a
            `datasets.Image` column. A URL raises `InputError`.
        directory: The base of a relative path. By default the working directory.

    Example:
        >>> import PIL.Image
        >>> from rlmods import Image
        >>> PIL.Image.new("RGB", (64, 32), "red").save("red.png")
        >>> image = Image("red.png")
        >>> image.size, image.format
        ((64, 32), 'png')
        >>> Image(image.read()) == image
        True
    """

    # A strong reference to the entry of this image in the weak cache of `rlmods.models.vision`.
    cache_entry: object = None

    def __init__(self, source: object, directory: Path | None = None) -> None:
        self._source: Path | bytes = _resolve_source(source, directory)

    def read(self) -> bytes:
        """Return the bytes of the image file."""
        with _convert_read_errors(repr(self)):
            return self._source if isinstance(self._source, bytes) else self._source.read_bytes()

    @cached_property
    def digest(self) -> str:
        """The 128-bit BLAKE2b hash of the file's bytes, in hexadecimal."""
        return hashlib.blake2b(self.read(), digest_size=16).hexdigest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and the height in pixels, after the EXIF orientation is applied."""
        with self._open_file() as pil_image:
            is_transposed = pil_image.getexif().get(_EXIF_ORIENTATION_TAG) in _TRANSPOSED_ORIENTATIONS
            return pil_image.size[::-1] if is_transposed else pil_image.size

    @property
    def format(self) -> str:
        """The file format in lower case, such as "png"."""
        with self._open_file() as pil_image:
            return str(pil_image.format).lower()

    def open(self) -> PIL.Image.Image:
        """Decode the image to 8-bit RGB, with its EXIF orientation applied."""
        with self._open_file() as pil_image:
            return _convert_to_rgb(pil_image)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and (self is other or self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: object) -> Image:
        return self

    def __str__(self) -> str:
        if isinstance(self._source, Path):
            return str(self._source)
        return f"data:image/{self.format};base64,{base64.b64encode(self._source).decode()}"

    def __repr__(self) -> str:
        if isinstance(self._source, Path):
            return f"Image({str(self._source)!r})"
        return f"Image({len(self._source)} bytes)"

    @contextmanager
    def _open_file(self) -> Iterator[PIL.Image.Image]:
        """Open the file without decoding its pixels. Raise `InputError` if it has more than `MAX_PIXELS`."""
        file = io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source
        with _convert_read_errors(repr(self)), PIL.Image.open(file) as pil_image:
            if pil_image.width * pil_image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            yield pil_image


class ImageTokenizer:
    """Converts an image to placeholder tokens and pixel inputs, with the `processor` of a vision-language model."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor = processor
        self.token = str(processor.image_token)
        self.token_id = processor.tokenizer.convert_tokens_to_ids(self.token)
        self._token_ids_by_size: dict[tuple[int, int], np.ndarray] = {}

    def set_longest_edge(self, longest_edge: int | None) -> None:
        """Make the processor resize images to `longest_edge` pixels. None keeps the processor's setting."""
        if longest_edge is None:
            return
        if not dict(self.processor.image_processor.size).get("longest_edge"):
            raise InputError(
                f"image_size={longest_edge} would have no effect, since this model reads images of one size. Remove it."
            )
        self.processor.image_processor.size["longest_edge"] = longest_edge
        self._token_ids_by_size = {}

    def build_inputs(self, image: Image, text_suffix: str = "") -> BatchFeature:
        """Return the model inputs, with batch size 1, for `image` followed by `text_suffix`."""
        return self.processor(
            text=self.token + text_suffix, images=[image.open()], add_special_tokens=False, return_tensors="pt"
        )

    def get_placeholder_text(self, image: Image) -> str:
        """Return the text to which the processor expands the image token for `image`."""
        return self.processor.tokenizer.decode(self._get_placeholder_ids(image), clean_up_tokenization_spaces=False)

    def get_token_ids(self, image: Image) -> np.ndarray:
        """Return the placeholder's ids from its first image token to its last.

        The ids outside that range are omitted, since they may merge with the adjacent text of a prompt.
        """
        token_ids = self._get_placeholder_ids(image)
        image_indices = np.flatnonzero(token_ids == self.token_id)
        return token_ids[image_indices[0] : image_indices[-1] + 1]

    def save_pretrained(self, directory: str | Path) -> None:
        """Save the processor, with the tokenizer's current chat template."""
        self.processor.chat_template = self.processor.tokenizer.chat_template
        self.processor.save_pretrained(directory)

    def _get_placeholder_ids(self, image: Image) -> np.ndarray:
        if image.size not in self._token_ids_by_size:
            self._token_ids_by_size[image.size] = self.build_inputs(image)["input_ids"][0].numpy()
        return self._token_ids_by_size[image.size]


def extract_tokenizer(processor: ProcessorMixin | PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return the processor's tokenizer with an `ImageTokenizer` attached. A tokenizer is returned unchanged."""
    if not hasattr(processor, "image_processor"):
        return processor
    tokenizer = processor.tokenizer
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    setattr(tokenizer, _IMAGE_TOKENIZER_ATTRIBUTE, ImageTokenizer(processor))
    return tokenizer


def get_image_tokenizer(tokenizer: PreTrainedTokenizerBase | None) -> ImageTokenizer | None:
    """Return the `ImageTokenizer` that `extract_tokenizer` attached to `tokenizer`, or None for a text-only model."""
    return getattr(tokenizer, _IMAGE_TOKENIZER_ATTRIBUTE, None)


def _resolve_source(source: object, directory: Path | None) -> Path | bytes:
    """Convert the arguments of `Image` to an absolute path, or to the bytes of an image file."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, Image):
        return source._source
    if isinstance(source, bytes):
        return source
    if isinstance(source, PIL.Image.Image):
        buffer = io.BytesIO()
        _convert_to_rgb(source).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
    if isinstance(source, str) and source.startswith("data:"):
        with _convert_read_errors("A data: URI"):
            return base64.b64decode(source.partition(",")[2])
    if is_url(source):
        raise InputError("Image URLs are not downloaded. Save the images as files, and pass their paths.")
    if isinstance(source, str | PathLike):
        return Path(directory or "", Path(source).expanduser()).absolute()
    raise InputError(f"An image must be a path, a data: URI, bytes or a PIL image, not {source!r:.100}.")


def _convert_to_rgb(pil_image: PIL.Image.Image) -> PIL.Image.Image:
    """Apply the EXIF orientation, reduce 16-bit channels to 8 bits, and composite any transparency onto white."""
    pil_image = ImageOps.exif_transpose(pil_image)
    if pil_image.mode.startswith("I;16"):
        pil_image = PIL.Image.fromarray((np.asarray(pil_image) >> 8).astype(np.uint8))
    if pil_image.has_transparency_data:
        background = PIL.Image.new("RGBA", pil_image.size, "white")
        pil_image = PIL.Image.alpha_composite(background, pil_image.convert("RGBA"))
    return pil_image.convert("RGB")


@contextmanager
def _convert_read_errors(source_name: str) -> Iterator[None]:
    """Re-raise an I/O or decoding error as an `InputError` that names `source_name`."""
    try:
        yield
    except (OSError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"{source_name} cannot be read: {error}.") from error
