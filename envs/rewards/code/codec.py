"""Converts values to and from JSON nodes. Decoding constructs only allowlisted types, so a node carries no code."""

from abc import ABC, abstractmethod
from collections import deque, namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

type Node = object
"""A JSON scalar, a list of nodes, or `{tag: payload}`."""

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_CONSTRUCTOR_ARGUMENTS: dict[str, Callable[..., list[object]]] = {
    "builtins.tuple": lambda value: [list(value)],
    "builtins.set": lambda value: [list(value)],
    "builtins.frozenset": lambda value: [list(value)],
    "builtins.dict": lambda value: [list(map(list, value.items()))],
    "builtins.bytes": lambda value: [value.decode("latin-1"), "latin-1"],
    "builtins.bytearray": lambda value: [value.decode("latin-1"), "latin-1"],
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "collections.Counter": lambda value: [dict(value)],
    "collections.OrderedDict": lambda value: [dict(value)],
    "collections.defaultdict": lambda value: [value.default_factory, dict(value)],
    "collections.deque": lambda value: [list(value), value.maxlen],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "pathlib.PosixPath": lambda value: [str(value)],
    "pathlib.PurePosixPath": lambda value: [str(value)],
}
_TYPES_BY_NAME = {cls.__name__: cls for cls in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}
_EXCEPTION_MODULES = frozenset({"builtins", "decimal", "json.decoder", "queue", "re", "statistics"})


class Codec(ABC):
    """One endpoint's encoder and decoder. Subclasses define how the remaining objects are passed by reference.

    A record is an instance of a class that the tests define, such as a list node. Its attributes are copied, and its
    key preserves its identity. They are stored in a flat table, so that long and cyclic structures need no recursion.
    """

    def __init__(self, record_key_prefix: str) -> None:
        self._record_key_prefix = record_key_prefix
        self._records: dict[str, object] = {}
        self._record_keys: dict[int, str] = {}

    @abstractmethod
    def is_record(self, value: object) -> bool: ...

    @abstractmethod
    def get_record_class(self, name: str) -> type: ...

    @abstractmethod
    def encode_reference(self, value: object) -> Node: ...

    @abstractmethod
    def decode_reference(self, tag: str, payload: Any) -> object: ...

    def encode(self, value: object) -> Node:
        """Return `[root node, attributes of each record by key]`."""
        if type(value) in _SCALAR_TYPES:
            return [value, {}]
        pending_keys: list[str] = []
        root = self._encode_node(value, pending_keys)
        attributes: dict[str, Node] = {}
        while pending_keys:
            if (key := pending_keys.pop()) not in attributes:
                attributes[key] = self._encode_node(dict(vars(self._records[key])), pending_keys)
        return [root, attributes]

    def decode(self, node: Any) -> Any:
        """Invert `encode`. `node` is unvalidated JSON, so a malformed one may raise any exception."""
        root, attributes = node
        if type(root) in _SCALAR_TYPES:
            return root
        pending_keys: list[str] = []
        value = self._decode_node(root, pending_keys)
        while pending_keys:
            if (key := pending_keys.pop()) in attributes:
                vars(self._records[key]).update(self._decode_node(attributes.pop(key), pending_keys))
        return value

    def _encode_node(self, value: Any, pending_keys: list[str]) -> Node:
        cls = type(value)
        if cls in _SCALAR_TYPES:
            return value
        if cls is list:
            return [item if type(item) in _SCALAR_TYPES else self._encode_node(item, pending_keys) for item in value]
        if (type_name := f"{cls.__module__}.{cls.__name__}") in _CONSTRUCTOR_ARGUMENTS:
            return {type_name: self._encode_node(_CONSTRUCTOR_ARGUMENTS[type_name](value), pending_keys)}
        if cls.__module__ == "numpy" and hasattr(value, "tolist"):
            arguments = [value.tolist(), value.dtype.str, value.shape, type_name == "numpy.ndarray"]
            return {"numpy": self._encode_node(arguments, pending_keys)}
        if cls.__bases__ == (tuple,) and hasattr(value, "_fields"):
            return {"namedtuple": self._encode_node([cls.__name__, value._fields, list(value)], pending_keys)}
        if cls is type and value in _TYPES_BY_NAME.values():
            return {"type": value.__name__}
        if is_exception_class(value) and value.__module__ in _EXCEPTION_MODULES:
            return {"exception_class": [value.__module__, value.__name__]}
        if self.is_record(value):
            key = self._record_keys.get(id(value), f"{self._record_key_prefix}{len(self._records)}")
            self._register_record(key, value)
            pending_keys.append(key)
            return {"record": [key, cls.__name__]}
        return self.encode_reference(value)

    def _decode_node(self, node: Any, pending_keys: list[str]) -> Any:
        if type(node) in _SCALAR_TYPES:
            return node
        if type(node) is list:
            return [item if type(item) in _SCALAR_TYPES else self._decode_node(item, pending_keys) for item in node]
        ((tag, payload),) = node.items()
        match tag:
            case _ if tag in _CONSTRUCTOR_ARGUMENTS:
                return _import_attribute(*tag.split("."))(*self._decode_node(payload, pending_keys))
            case "numpy":
                items, dtype, shape, is_array = self._decode_node(payload, pending_keys)
                array = _import_attribute("numpy", "array")(items, dtype).reshape(shape)
                return array if is_array else array[()]
            case "namedtuple":
                name, fields, items = self._decode_node(payload, pending_keys)
                return namedtuple(name, fields, rename=True)(*items)
            case "type":
                return _TYPES_BY_NAME[payload]
            case "exception_class":
                if payload[0] not in _EXCEPTION_MODULES or not is_exception_class(cls := _import_attribute(*payload)):
                    raise TypeError(f"{payload} is not an allowlisted exception class.")
                return cls
            case "record":
                key, class_name = payload
                if key not in self._records:
                    self._register_record(key, object.__new__(self.get_record_class(class_name)))
                pending_keys.append(key)
                return self._records[key]
        return self.decode_reference(tag, payload)

    def _register_record(self, key: str, record: object) -> None:
        self._records[key] = record
        self._record_keys[id(record)] = key


def is_exception_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def update_in_place(target: Any, source: Any) -> None:
    """Replace the content of `target` with that of `source`, if `target` is a mutable container."""
    if isinstance(target, list | bytearray | deque):
        target.clear()
        target.extend(source)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(source)
    elif type(target).__name__ == "ndarray" and target.flags.writeable:
        target[...] = source


def _import_attribute(module_name: str, name: str) -> Any:
    return getattr(__import__(module_name, fromlist=[name]), name)
