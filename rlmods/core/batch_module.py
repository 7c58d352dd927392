"""The base class of the modules that read and write a batch."""

from collections.abc import Iterable
from typing import Any, Self

from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

from rlmods.core.batch import Key, build_missing_key_error
from rlmods.utils.errors import check_choice


class BatchModule(TensorDictModuleBase):
    """A TensorDict module whose keys can be renamed with `set_keys`. Its code always uses the standard names.

    Args:
        in_keys: The keys that it requires.
        out_keys: The keys that it writes.
        optional_keys: The keys that it reads if the batch has them.
    """

    def __init__(self, in_keys: Iterable[Key], out_keys: Iterable[Key], optional_keys: Iterable[Key] = ()) -> None:
        super().__init__()
        self.in_keys: list[Key] = []
        self.out_keys = list(out_keys)
        self.optional_keys = list(optional_keys)
        self._names: dict[Key, Key] = {}  # From each standard key to the key in the batch.
        self.declare_keys(in_keys, [*self.out_keys, *self.optional_keys])

    def declare_keys(self, in_keys: Iterable[Key] = (), other_keys: Iterable[Key] = ()) -> None:
        """Add `in_keys` that this module requires, and `other_keys` that it may read or write."""
        in_keys = list(in_keys)
        self._names = {key: key for key in [*in_keys, *other_keys]} | self._names
        self.in_keys = list(dict.fromkeys([*self.in_keys, *map(self.resolve_key, in_keys)]))

    def set_keys(self, **names: Key) -> Self:
        """Rename standard keys: `GRPOLoss().set_keys(advantage="my_advantage")`."""
        for standard_key in names:
            check_choice(f"A key of {type(self).__name__}", standard_key, self._names)
        renamed = {self._names[standard_key]: name for standard_key, name in names.items()}
        self._names.update(names.items())
        self.in_keys = [renamed.get(key, key) for key in self.in_keys]
        self.out_keys = [renamed.get(key, key) for key in self.out_keys]
        self.optional_keys = [renamed.get(key, key) for key in self.optional_keys]
        return self

    def resolve_key(self, standard_key: Key) -> Key:
        """Return the key in the batch that this module uses for `standard_key`."""
        return self._names.get(standard_key, standard_key)

    def remap_keys(self, batch: TensorDict) -> TensorDict:
        """Return a shallow copy of a batch with the standard keys, under this module's renamed keys."""
        return TensorDict({self.resolve_key(key): value for key, value in batch.items()}, batch.batch_size)

    def select_standard_keys(self, batch: TensorDict) -> TensorDict:
        """Return the entries of `batch` that this module reads, under the standard keys."""
        read_keys = [*self.in_keys, *self.optional_keys]
        entries = {
            standard_key: batch.get(key)
            for standard_key, key in self._names.items()
            if key in read_keys and key in batch
        }
        return TensorDict(entries, batch.batch_size)

    def read(self, batch: TensorDict, standard_key: Key) -> Any:
        """Return the entry for `standard_key`. If it is missing, raise an `InputError` that names its writer."""
        value = self.read_optional(batch, standard_key)
        if value is None:
            raise build_missing_key_error(type(self).__name__, self.resolve_key(standard_key), standard_key)
        return value

    def read_optional(self, batch: TensorDict, standard_key: Key) -> Any:
        """Return the entry for `standard_key`, or None."""
        return batch.get(self.resolve_key(standard_key), None)
