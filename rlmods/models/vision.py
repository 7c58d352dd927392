"""Image inputs. Inside the wrapper, each image token gets a negative id that is derived from the image's content.

Prefix sharing and the KV cache compare token ids, so they distinguish images without any code for images.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from rlmods.chat.images import Image, ImageTokenizer
from rlmods.models.backend import Backend
from rlmods.models.patches import check_patches_enabled, transform_output
from rlmods.models.probe import outputs_match
from rlmods.models.runner import ForwardRunner
from rlmods.utils.errors import InputError

_POSITION_BITS = 16  # A negative id is `-1 - (image key << _POSITION_BITS) - position within the image`.
_MAX_CACHED_IMAGES = 256


@dataclass
class _ImageEntry:
    """The most recent image with a given content. All equal images reference the entry, which keeps it alive."""

    image: Image


_entries_by_key: WeakValueDictionary[int, _ImageEntry] = WeakValueDictionary()


class ImageEmbedder:
    """Freezes a model's image encoder and caches its features, which sampling, scoring and the reference share."""

    def __init__(self, backend: Backend, image_tokenizer: ImageTokenizer) -> None:
        self.features: dict[str, Tensor] = {}
        """By image digest, [image tokens, hidden size]. A wrapper's replica shares this cache."""
        self._backend = backend
        self._model = backend.model
        self._image_tokenizer = image_tokenizer
        self._is_verified = False
        language_weights = {*self._model.get_decoder().parameters(), *self._model.get_output_embeddings().parameters()}
        for weight in set(self._model.parameters()) - language_weights:
            weight.requires_grad_(False)
        backend.weights.convert_parameters()

    def mark_image_tokens(self, tokens: np.ndarray, images: Sequence[Image] | None) -> np.ndarray:
        """Return a copy of one row of `tokens` in which the tokens of `images` have negative ids.

        An image is located by its complete token sequence, so an image token that the model sampled is not changed.
        """
        tokens = tokens.astype(np.int64)
        images = images or ()
        start = 0
        for index, image in enumerate(images):
            if not self._is_verified:
                self._verify_model(image)
            image_tokens = self._image_tokenizer.get_token_ids(image)
            start = tokens.tobytes().find(image_tokens.tobytes(), start * tokens.itemsize) // tokens.itemsize
            if start < 0:
                raise InputError(f"A row has {len(images)} images, but lacks the tokens of image {index + 1}.")
            key = int(image.digest, 16) % 2 ** (62 - _POSITION_BITS)
            entry = _entries_by_key.setdefault(key, _ImageEntry(image))
            entry.image = image
            image.cache_entry = entry
            positions = start + np.flatnonzero(image_tokens == self._image_tokenizer.token_id)
            tokens[positions] = -1 - ((key << _POSITION_BITS) + np.arange(len(positions)))
        return tokens

    @contextmanager
    def embed_images(self, tokens: Tensor) -> Iterator[Tensor]:
        """Yield valid input ids. Within the block, image features replace the embeddings of the negative ids."""
        if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
            yield tokens
            return
        is_image = tokens < 0
        if not is_image.any():
            yield tokens
            return
        locations = [divmod(-1 - token, 2**_POSITION_BITS) for token in tokens[is_image].tolist()]
        features_by_key = {key: self._get_features(_entries_by_key[key].image) for key in dict(locations)}
        features = torch.stack([features_by_key[key][position] for key, position in locations])

        def insert_features(embeddings: Tensor) -> Tensor:
            return embeddings.masked_scatter(is_image[..., None], features.to(embeddings.dtype))

        with transform_output(self._model.get_input_embeddings(), insert_features):
            yield tokens.clamp(min=0)

    def _create_runner(self) -> ForwardRunner:
        self._backend.weights.refresh()
        return ForwardRunner.for_training(self._backend)

    def _get_features(self, image: Image) -> Tensor:
        if (features := self.features.get(image.digest)) is None:
            features = self.features[image.digest] = self._encode_image(image)
            for digest in list(self.features)[:-_MAX_CACHED_IMAGES]:
                self.features.pop(digest, None)
        return features

    @torch.inference_mode(False)
    @torch.no_grad()
    def _encode_image(self, image: Image) -> Tensor:
        inputs = self._image_tokenizer.build_inputs(image).to(self._model.device)
        pixel_inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
        output = self._create_runner().run(self._model.get_image_features, **pixel_inputs)
        return output.pooler_output[0].flatten(0, -2)

    @torch.no_grad()
    def _verify_model(self, image: Image) -> None:
        """Compare with the model's forward pass. Some models give image tokens special positions or attention."""
        check_patches_enabled("An image input")
        inputs = self._image_tokenizer.build_inputs(image, " Hello there").to(self._model.device)
        runner = self._create_runner()
        expected = runner.run(self._model, **inputs).logits.float()
        runner.vision = self
        self._is_verified = True  # So that `mark_image_tokens` does not recurse.
        tokens = torch.from_numpy(self.mark_image_tokens(inputs["input_ids"][0].cpu().numpy(), [image]))[None]
        tolerance = 1e-2 if self._backend.dtype == torch.float32 else 0.5
        self._is_verified = outputs_match(expected, lambda: runner(tokens.to(runner.device)).logits.float(), tolerance)
        if not self._is_verified:
            raise InputError(
                f"Image inputs are not supported for {type(self._model).__name__}. Use a model that gives image tokens "
                "the same positions and attention as text tokens, such as SmolVLM or LLaVA."
            )
