"""The collector of the offline recipes, which tokenizes and batches a dataset."""

import math
import warnings
from array import array
from collections.abc import Generator, Iterator, MutableSequence
from dataclasses import dataclass
from itertools import batched, chain, islice
from random import Random

from tensordict import TensorDict
from transformers import PreTrainedTokenizerBase

from rlmods.collectors.collector import EXHAUSTED_MESSAGE
from rlmods.collectors.offline_dataset import Examples
from rlmods.core.batch import stack_rows
from rlmods.core.protocols import StateDict
from rlmods.data.disk_backed_list import ROWS_IN_MEMORY
from rlmods.data.encoding import SampleEncoder, TextModel
from rlmods.data.row import Row
from rlmods.data.sources import DataSource
from rlmods.data.truncation import LengthLimiter, TokenizedExample
from rlmods.data.unknown_tokens import warn_unknown_tokens
from rlmods.utils.errors import InputError, check_at_least
from rlmods.utils.seeds import derive_seed

_SHUFFLE_WINDOW = 10_000


@dataclass
class _RowCounts:
    """The number of data rows by the result of their tokenization."""

    total: int = 0
    kept: int = 0
    overlong: int = 0
    truncated: int = 0
    with_unknown_tokens: int = 0

    def add_example(self, example: TokenizedExample) -> None:
        is_kept = bool(example.samples)
        self.total += 1
        self.kept += is_kept
        self.overlong += example.is_overlong
        self.truncated += example.is_overlong and is_kept
        self.with_unknown_tokens += example.has_unknown_tokens


class DatasetCollector:
    """An iterable that yields `batch_size` data rows at each step. The last batch of an epoch may be smaller.

    A preference pair counts as one data row.

    Args:
        data: An `Examples`, or a data source from which one is built.
        model: The wrapper that will be trained, or the tokenizer of a causal model.
        batch_size: The number of data rows in a batch.
        steps: The maximum number of batches.
        epochs: The maximum number of passes over the data. It is 1 if `steps` is not set either.
        shuffle: Whether to shuffle the rows in each epoch. A stream is shuffled in windows of 10,000 rows.
        seed: The seed for shuffling.
        max_tokens: The maximum length of a sequence. By default the model's context length.
        max_prompt_tokens: The maximum length of a prompt.
        overlong: The handling of a row that exceeds a limit: "error", "drop" or "truncate".
        reward_scale: The `(mean, std)` that standardize the rewards of "rewarded" data. By default those of `data`.

    Attributes:
        steps_per_epoch: None for a stream, and for a large dataset of which `steps` reaches only a part.

    Example:
        >>> from rlmods.collectors import DatasetCollector
        >>> from rlmods.testing import tiny_tokenizer
        >>> tokenizer = tiny_tokenizer()
        >>> (batch,) = DatasetCollector([{"prompt": "What is 2 + 2?", "completion": "4"}], tokenizer)
        >>> tokenizer.decode(batch["tokens"][batch["action_mask"]])
        '4</s>'
    """

    def __init__(
        self,
        data: Examples | DataSource,
        model: TextModel | PreTrainedTokenizerBase,
        *,
        batch_size: int = 16,
        steps: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        max_tokens: int | None = None,
        max_prompt_tokens: int | None = None,
        overlong: str = "error",
        reward_scale: tuple[float, float] | None = None,
    ) -> None:
        check_at_least(1, batch_size=batch_size, steps=steps, epochs=epochs)
        self.examples = data if isinstance(data, Examples) else Examples(data)
        self.batch_size = batch_size
        self.steps = steps
        self.epochs = None if steps and not epochs else epochs or 1
        self.shuffle = shuffle
        self.seed = seed
        self.reward_scale = reward_scale or self.examples.compute_reward_scale()
        self.step = 0
        self.metrics: dict[str, float] = {}
        self._epoch = 0
        self._position = 0  # The number of rows consumed in this epoch, including dropped ones.
        self._is_exhausted = False
        self._limiter = LengthLimiter(
            SampleEncoder.from_model(model), max_tokens, max_prompt_tokens, overlong, self.examples.unknown_tokens
        )
        self._tokenized_cache: dict[int, TokenizedExample] = {}
        self.steps_per_epoch = self._validate_rows()

    @property
    def total_steps(self) -> int | None:
        """The number of batches in the run, or None if it is not known in advance."""
        steps_in_epochs = self.epochs and self.steps_per_epoch and self.epochs * self.steps_per_epoch
        return min(filter(None, [self.steps, steps_in_epochs]), default=None)

    def __iter__(self) -> Generator[TensorDict]:
        if self._is_exhausted:
            raise InputError(EXHAUSTED_MESSAGE)
        while self.step < (self.steps or math.inf) and self._epoch < (self.epochs or math.inf):
            rows = self._iter_epoch_rows(self._position)
            while self.step < (self.steps or math.inf):
                batch = self._collect_batch(rows)
                if batch is None:
                    self._epoch += 1
                    self._position = 0
                    break
                self.step += 1
                yield batch
        self._is_exhausted = True

    def update_weights(self, learner: object) -> None:
        """Do nothing, because there is no sampler. The method lets one training loop use any collector."""

    def state_dict(self) -> StateDict:
        return {"step": self.step, "epoch": self._epoch, "position": self._position, "data": self.examples.checksum}

    def load_state_dict(self, state: StateDict) -> None:
        self.examples.verify_checksum(state["data"])
        self.step = state["step"]
        self._epoch = state["epoch"]
        self._position = state["position"]
        self._is_exhausted = False

    def _iter_epoch_rows(self, start: int = 0) -> Iterator[tuple[int, Row]]:
        """Yield each row with its index, in the current epoch's order, from the position `start`."""
        if self.examples.is_stream:
            windows = batched(enumerate(self.examples), _SHUFFLE_WINDOW, strict=False)
            shuffled_windows = (self._shuffle_window(list(window), index) for index, window in enumerate(windows))
            yield from islice(chain.from_iterable(shuffled_windows), start, None)
        else:
            rows = self.examples.rows
            order = self._shuffle_window(array("q", range(len(rows))))
            yield from ((row_index, rows[row_index]) for row_index in islice(order, start, None))

    def _shuffle_window[T](self, window: MutableSequence[T], window_index: int = 0) -> MutableSequence[T]:
        if self.shuffle:
            Random(derive_seed(self.seed, "data", self._epoch, window_index)).shuffle(window)
        return window

    def _collect_batch(self, rows: Iterator[tuple[int, Row]]) -> TensorDict | None:
        """Return the next batch, or None at the end of the epoch."""
        examples: dict[int, TokenizedExample] = {}
        counts = _RowCounts()
        for row_index, row in rows:
            examples[row_index] = self._tokenized_cache.get(row_index) or self._tokenize_row(row_index, row)
            counts.add_example(examples[row_index])
            if counts.kept == self.batch_size:
                break
        if not counts.kept:
            return None
        batch = stack_rows([row for index, example in examples.items() for row in self._build_rows(index, example)])
        self._position += counts.total  # Only for a complete batch, so that a checkpoint after an error loses no row.
        self.metrics = {"epoch": self._epoch + 1, "rows": counts.kept, "tokens": int(batch["attention_mask"].sum())}
        dropped_count = counts.total - counts.kept
        if self._limiter.overlong != "error":
            self.metrics |= {"rows/dropped": dropped_count, "rows/truncated": counts.truncated}
        if self._limiter.unknown_tokens != "error":
            self.metrics |= {"rows/dropped": dropped_count, "rows/unknown_tokens": counts.with_unknown_tokens}
        return batch

    def _build_rows(self, row_index: int, example: TokenizedExample) -> Iterator[TensorDict]:
        """Yield the batch rows of one data row. Each of its samples, such as a side of a pair, is an episode."""
        mean, std = self.reward_scale
        ids_per_row = 2 if self.examples.form == "unpaired" else len(example.samples)  # Any of its rows may be a pair.
        for sample_index, (reward, sequences) in enumerate(example.samples):
            episode_id = row_index * ids_per_row + sample_index
            columns: dict[str, float] = {"prompt_id": row_index, "group_id": row_index, "episode_id": episode_id}
            if reward is not None:
                columns["reward"] = (reward - mean) / std
            yield from (sequence.to_tensordict().update(columns) for sequence in sequences)

    def _tokenize_row(self, row_index: int, row: Row) -> TokenizedExample:
        samples = self.examples.parse_row(row_index, row)
        with self.examples.row_error_context(row_index):
            return self._limiter(samples)

    def _validate_rows(self) -> int | None:
        """Tokenize all rows, or of a large dataset those that the run will reach. Return `steps_per_epoch`."""
        rows = self.examples.rows
        description = self.examples.rows_description
        required_count = (self.steps or math.inf) * self.batch_size if len(rows) > ROWS_IN_MEMORY else math.inf
        counts = _RowCounts()
        for row_index, row in self._iter_epoch_rows() if required_count < len(rows) else enumerate(rows):
            if counts.kept >= required_count:
                description = f"the {counts.total:,} rows that this run reaches"
                break
            example = self._tokenize_row(row_index, row)
            if counts.total < ROWS_IN_MEMORY:
                self._tokenized_cache[row_index] = example
            counts.add_example(example)
        self._report_row_counts(counts, description)
        return None if self.examples.is_stream or counts.total < len(rows) else math.ceil(counts.kept / self.batch_size)

    def _report_row_counts(self, counts: _RowCounts, description: str) -> None:
        """Raise `InputError` if all rows are dropped, and warn of overlong rows and unknown tokens."""
        source = self.examples.source
        if not counts.kept:
            cause = "are overlong" + " or have text that the tokenizer lacks" * bool(counts.with_unknown_tokens)
            raise InputError(f"{source}: All of {description} {cause}, and leave nothing to train on.")
        if counts.overlong:
            handling = f"{counts.truncated} truncated and {counts.overlong - counts.truncated} dropped"
            warnings.warn(f"{source}: {counts.overlong} of {description} are overlong: {handling}.", stacklevel=4)
        if counts.with_unknown_tokens:
            subject = f"{source}: {counts.with_unknown_tokens} of {description}"
            warn_unknown_tokens(subject, self._limiter.unknown_tokens)
