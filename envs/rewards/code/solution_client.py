"""Runs in the tests' sandbox: the tests' only access to the solution. Every incoming message is untrusted."""

import builtins
import os
import sys
from collections import deque
from types import BuiltinFunctionType

from rlmods.envs.rewards.code.codec import Node, is_exception_class, update_in_place
from rlmods.envs.rewards.code.connection import Connection
from rlmods.envs.rewards.code.json_text import format_json, parse_json
from rlmods.envs.rewards.code.proxy import Proxy
from rlmods.envs.rewards.code.shared_state import SharedState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_READ_OPERATIONS = ("get_global", "getattr", "getitem")


class SolutionClient(Connection):
    """The tests' endpoint of the connection.

    The attribute `inspects_arguments` is whether the current test sees the solution's changes to a call's arguments.

    Args:
        socket_fd: The file descriptor of the socket to the solution's sandbox.
        class_names: The solution's globals whose instances are objects under test.
        record_class_names: The tests' classes that the solution may construct.
    """

    def __init__(self, socket_fd: int, class_names: list[str], record_class_names: list[str]) -> None:
        super().__init__(socket_fd, record_key_prefix="tests")
        self.inspects_arguments = False
        self.shared_state = SharedState(lambda container: format_json(self.encode(container)))
        self._class_names = class_names
        self._record_class_names = record_class_names
        self._exported_objects: dict[int, Any] = {}
        self._record_classes: dict[str, type] = {}
        self._proxies: dict[int, Proxy | type] = {}
        self._remote_ids: dict[int, int] = {}
        self._class_ids: set[int] = set()
        self._instance_ids: set[int] = set()
        self._operator_result_ids: set[int] = set()

    def request(self, operation: str, *arguments: object) -> Any:
        with self._lock:
            for update in self.shared_state.collect_updates():
                super().request(*update)
            result = super().request(operation, *arguments)
            if operation in _READ_OPERATIONS and (
                isinstance(result, (list, dict, set, bytearray, deque)) or type(result).__name__ == "ndarray"
            ):
                self.shared_state.track_container(result, (operation, *arguments))
            return result

    def get_global(self, name: str) -> object:
        """Return the solution's global variable. End the process if it is undefined, so that no test catches that."""
        try:
            value = self.request("get_global", name)
        except Exception:
            os._exit(1)
        if isinstance(value, Proxy) and name in self._class_names:
            self._class_ids.add(id(value))
        return value

    def call_function(self, function: Proxy, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Call the solution's `function`, and apply its standard output and any visible mutation of the arguments."""
        captures_stdout = sys.stdout is not sys.__stdout__
        response = self.request("call", function, list(args), kwargs or None, self.inspects_arguments, captures_stdout)
        result, final_arguments, output = response
        if output:
            sys.stdout.write(output)
        # If mutations were always visible, `xs.clear(); return []` would pass `assert solve(xs) == sorted(xs)`.
        if self.inspects_arguments or result is None:
            arguments = [*args, *kwargs.values()]
            final_values, result_index = self.decode(parse_json(final_arguments))
            for argument, final_value in zip(arguments, final_values, strict=True):
                update_in_place(argument, final_value)
            if self.inspects_arguments and result_index is not None:
                result = arguments[result_index]
        if isinstance(result, Proxy) and id(function) in self._class_ids:
            self._instance_ids.add(id(result))
        return result

    def propagate_under_test(self, operand: Proxy, result: object) -> None:
        """Mark an operator's `result` as under test if `operand` is."""
        if isinstance(result, Proxy) and self.is_under_test(operand):
            self._operator_result_ids.add(id(result))

    def is_under_test(self, proxy: Proxy) -> bool:
        return id(proxy) in self._instance_ids or id(proxy) in self._operator_result_ids

    def can_send_operand(self, proxy: Proxy, operand: object, is_comparison: bool = False) -> bool:
        """Return whether the solution may receive `operand` for an operator of `proxy`.

        An operator's result may be a number, as in `abs(v @ w - 11) < 0.1`, so it receives no operand to compare with.
        """
        if isinstance(operand, Proxy):
            return True
        return id(proxy) in self._instance_ids if is_comparison else self.is_under_test(proxy)

    def handle_request(self, operation: str, *arguments: Any) -> object:
        """Call a function, or advance an iterator, that the tests passed to the solution."""
        if operation == "next":
            return next(self._exported_objects[arguments[0]])
        object_id, args, kwargs = arguments
        return self._exported_objects[object_id](*args, **kwargs)

    def is_record(self, value: object) -> bool:
        cls = type(value)
        if cls.__module__ != "__main__" or callable(value) or not hasattr(value, "__dict__"):
            return False
        self._record_classes[cls.__name__] = cls
        return True

    def get_record_class(self, name: str) -> type:
        if name not in self._record_classes and name in self._record_class_names:
            return vars(sys.modules["__main__"])[name]
        return self._record_classes[name]

    def encode_reference(self, value: object) -> Node:
        if id(value) in self._remote_ids:
            return {"solution_object": self._remote_ids[id(value)]}
        if isinstance(value, BuiltinFunctionType) and value in vars(builtins).values():
            return {"builtin_function": value.__name__}
        if not callable(value) and not hasattr(value, "__next__"):
            raise TypeError(f"A value of type {type(value).__name__} cannot be passed to the solution.")
        self._exported_objects[id(value)] = value
        return {"test_function" if callable(value) else "test_iterator": id(value)}

    def decode_reference(self, tag: str, payload: Any) -> object:
        if tag == "solution_exception_class":
            remote_id, name, encoded_bases = payload
            bases = tuple(filter(is_exception_class, self.decode(encoded_bases)))
            return self._register_proxy(remote_id, type(name, bases, {}))
        proxy = self._proxies[payload] if payload in self._proxies else self._register_proxy(payload, Proxy(self))
        return self._await_coroutine(proxy) if tag == "coroutine" else proxy

    async def _await_coroutine(self, coroutine: Proxy | type) -> object:
        return self.request("await", coroutine)

    def _register_proxy(self, remote_id: int, new_proxy: Proxy | type) -> Proxy | type:
        """Return the one proxy for `remote_id`, so that `is` works."""
        proxy = self._proxies.setdefault(remote_id, new_proxy)
        self._remote_ids[id(proxy)] = remote_id
        return proxy
