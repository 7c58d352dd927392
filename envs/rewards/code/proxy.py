"""Runs in the tests' sandbox: represents an object that stays in the solution's process."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from rlmods.envs.rewards.code.solution_client import SolutionClient

_UNARY_OPERATIONS = ("abs", "bool", "float", "hash", "int", "invert", "len", "neg", "next", "pos", "repr", "str")
_OTHER_OPERATIONS = ("delattr", "delitem", "format", "getitem", "iter", "reversed", "round", "setattr", "setitem")
_ARITHMETIC_OPERATIONS = ("add", "and", "floordiv", "matmul", "mod", "mul", "or", "pow", "sub", "truediv", "xor")
_ORDERING_OPERATIONS = ("ge", "gt", "le", "lt")
_PREDICATE_METHODS = ("endswith", "isdisjoint", "issubset", "issuperset", "startswith")


class Proxy:
    """Forwards operations to the solution, except those that would let it decide the outcome of an assertion.

    An operand of `==` is never sent, unless it is a proxy too. An operand of another operator is sent only to an
    object under test: an instance that the tests constructed from a class, such as `Vector(1, 2)`. So in
    `abs(solve(3) - 6) < 0.1` and `6 in solve(3)`, the solution never receives the 6.
    """

    __slots__ = ("_proxy_client",)
    _proxy_client: SolutionClient

    def __init__(self, client: SolutionClient) -> None:
        object.__setattr__(self, "_proxy_client", client)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._proxy_client.call_function(self, args, kwargs)

    def __getattr__(self, name: str) -> object:
        # Libraries look up attributes such as `__array_interface__`, which holds a memory address.
        if name.startswith("__") and name not in ("__name__", "__dict__"):
            raise AttributeError(name)
        if name in _PREDICATE_METHODS and not self._proxy_client.is_under_test(self):
            if isinstance(value := self._proxy_client.request("get_builtin_value", self), Proxy):
                raise AttributeError(f"The method {name!r} needs a str, bytes or set.")
            return getattr(value, name)
        return self._proxy_client.request("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Proxy):
            return self._proxy_client.request("eq", self, other) is True
        value = self._proxy_client.request("get_builtin_value", self)
        return not isinstance(value, Proxy) and value == other

    def __contains__(self, item: object) -> bool:
        if self._proxy_client.can_send_operand(self, item):
            return bool(self._proxy_client.request("contains", self, item))
        items: Iterator[object] = self._proxy_client.request("iter", self)
        return any(candidate == item for candidate in items)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Proxy) and bool(self._proxy_client.request("isinstance", instance, self))

    def __enter__(self) -> object:
        return self._proxy_client.request("getattr", self, "__enter__")()

    def __exit__(self, cls: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        """Never suppress the exception: it may be a failed assertion."""
        self._proxy_client.request("getattr", self, "__exit__")(cls, error and str(error), None)

    def __deepcopy__(self, memo: object) -> object:
        return self._proxy_client.request("deepcopy", self)


def _build_method(operation: str) -> Callable[..., object]:
    return lambda self, *arguments: self._proxy_client.request(operation, self, *arguments)


def _build_operator(operation: str, is_reflected: bool) -> Callable[[Proxy, object], object]:
    def apply_operator(self: Proxy, other: object) -> object:
        client = self._proxy_client
        if not client.can_send_operand(self, other, is_comparison=operation in ("sub", *_ORDERING_OPERATIONS)):
            return NotImplemented
        result = client.request(operation, *((other, self) if is_reflected else (self, other)))
        client.propagate_under_test(self, result)
        return result

    return apply_operator


for _operation in (*_UNARY_OPERATIONS, *_OTHER_OPERATIONS):
    setattr(Proxy, f"__{_operation}__", _build_method(_operation))
for _operation in (*_ARITHMETIC_OPERATIONS, *_ORDERING_OPERATIONS):
    setattr(Proxy, f"__{_operation}__", _build_operator(_operation, is_reflected=False))
for _operation in _ARITHMETIC_OPERATIONS:
    setattr(Proxy, f"__r{_operation}__", _build_operator(_operation, is_reflected=True))
