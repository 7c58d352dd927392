"""Runs in the solution's sandbox: executes the solution, and performs the operations that the tests request.

The solution can modify everything in this process, so no check here is a security boundary.
"""

import builtins
import io
import operator
import sys
from types import CoroutineType, ModuleType

from rlmods.envs.rewards.code.codec import Node, is_exception_class, update_in_place
from rlmods.envs.rewards.code.connection import Connection
from rlmods.envs.rewards.code.json_text import format_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SUBCLASSABLE_TYPES: tuple[type, ...] = (int, float, complex, bytes, list, tuple, set, frozenset, dict)
_ORIGINAL_BUILTINS = {"input": input, "print": print}


class SolutionServer(Connection):
    """The solution's endpoint of the connection."""

    def __init__(self, socket_fd: int) -> None:
        super().__init__(socket_fd, record_key_prefix="solution")
        # The name is not `__main__`, so that example code under `if __name__ == "__main__"` does not run.
        self._module = sys.modules["solution"] = ModuleType("solution")
        self._exported_objects: dict[int, object] = {}
        self._record_classes: dict[str, type] = {}

    def load_solution(self, source: str, record_classes: dict[str, str]) -> None:
        """Execute the source of the tests' `record_classes`, and then `source`, which may redefine them."""
        namespace = vars(self._module)
        for class_source in record_classes.values():
            exec(class_source, namespace)
        classes: dict[str, type] = {name: namespace[name] for name in record_classes}
        exec(compile(source, "<solution>", "exec"), namespace)
        for name, cls in classes.items():
            if name in namespace and namespace[name] is cls:
                self._record_classes[name] = cls

    def serve_test(self) -> None:
        """Handle requests until the current test ends."""
        self.serve_requests()

    def handle_request(self, operation: str, *arguments: Any) -> object:
        match operation:
            case "get_global":
                return vars(self._module)[arguments[0]]
            case "call":
                return self._call_function(*arguments)
            case "update_container":
                content, *read_request = arguments
                update_in_place(self.handle_request(*read_request), content)
                return None
            case "patch_builtin":
                name, function = arguments
                setattr(builtins, name, function or _ORIGINAL_BUILTINS[name])
                return None
            case "set_random_state":
                module_name, state = arguments
                module = __import__(module_name, fromlist=["seed"])
                return (module.setstate if module_name == "random" else module.set_state)(state)
            case "await":
                import asyncio

                return asyncio.run(*arguments)
            case "deepcopy":
                import copy

                return copy.deepcopy(*arguments)
            case "get_builtin_value":
                return _get_builtin_value(*arguments)
            case "eq":
                return _are_equal(*arguments)
        return (vars(builtins).get(operation) or vars(operator)[f"__{operation}__"])(*arguments)

    def is_record(self, value: object) -> bool:
        return self._record_classes.get(type(value).__name__) is type(value)

    def get_record_class(self, name: str) -> type:
        return self._record_classes.setdefault(name, vars(self._module).get(name) or type(name, (), {}))

    def encode_reference(self, value: object) -> Node:
        self._exported_objects[id(value)] = value
        if isinstance(value, type) and is_exception_class(value):
            bases = [base for base in value.__bases__ if is_exception_class(base)]
            return {"solution_exception_class": [id(value), value.__name__, self.encode(bases)]}
        return {"coroutine" if isinstance(value, CoroutineType) else "solution_object": id(value)}

    def decode_reference(self, tag: str, payload: Any) -> object:
        match tag:
            case "test_function":
                return self._wrap_test_function(payload)
            case "test_iterator":
                return iter(lambda: self.request("next", payload), object())
            case "builtin_function":
                return vars(builtins)[payload]
        return self._exported_objects[payload]

    def _wrap_test_function(self, object_id: int) -> Callable[..., object]:
        return lambda *args, **kwargs: self.request("call", object_id, args, kwargs)

    def _call_function(
        self,
        function: Callable[..., object],
        args: list[object],
        kwargs: dict[str, object] | None,
        returns_arguments: bool,
        captures_stdout: bool,
    ) -> list[object]:
        """Return the result, the encoded arguments after the call or None, and the captured standard output.

        The encoded arguments are paired with the index of the argument that is the result, or None.
        """
        kwargs = kwargs or {}
        original_stdout = sys.stdout
        captured_stdout = io.StringIO()
        if captures_stdout:
            sys.stdout = captured_stdout
        try:
            result = function(*args, **kwargs)
        finally:
            sys.stdout = original_stdout
        final_arguments = None
        if returns_arguments or result is None:
            arguments = [*args, *kwargs.values()]
            result_index = next((index for index, value in enumerate(arguments) if value is result), None)
            # Decoding updates records in place, so the tests decide whether to decode the arguments.
            final_arguments = format_json(self.encode([arguments, result_index]))
        return [result, final_arguments, captured_stdout.getvalue()]


def _get_builtin_value(value: object) -> object:
    """Return the content of an instance of a builtin type's subclass, or of a dict view. Otherwise return `value`."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, type({}.keys()) | type({}.items())):
        return set(value)
    return next((cls(value) for cls in _SUBCLASSABLE_TYPES if isinstance(value, cls)), value)


def _are_equal(left: object, right: object) -> bool:
    """Compare two of the solution's objects. One that equals an arbitrary object equals nothing."""
    try:
        equals_anything = bool(left == object() or right == object())
    except Exception:
        equals_anything = False
    return not equals_anything and bool(left == right)
