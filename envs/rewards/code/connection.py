"""Requests and responses between the tests' sandbox and the solution's, as JSON lines on a socket."""

import os
import sys
from _thread import RLock
from abc import abstractmethod

from rlmods.envs.rewards.code.codec import Codec
from rlmods.envs.rewards.code.json_text import format_json, parse_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Connection(Codec):
    """One endpoint. Requests nest, because the solution may call a function that the tests passed to it."""

    def __init__(self, socket_fd: int, record_key_prefix: str) -> None:
        super().__init__(record_key_prefix)
        sys.set_int_max_str_digits(0)
        self._reader = os.fdopen(socket_fd, "rb")
        self._writer = os.fdopen(os.dup(socket_fd), "wb")
        self._lock = RLock()

    @abstractmethod
    def handle_request(self, operation: str, *arguments: object) -> object: ...

    def request(self, operation: str, *arguments: object) -> Any:
        """Return the peer's result, or raise its exception."""
        with self._lock:
            self.send_message("request", [operation, *arguments])
            result, error = self.serve_requests()
        if error is None:
            return result
        # StopIteration would end a loop such as `all(map(check, cases))` early, as if every case had passed.
        if isinstance(error, StopIteration | StopAsyncIteration) and operation != "next":
            raise RuntimeError(f"The operation {operation!r} raised {error!r}.")
        raise error

    def serve_requests(self) -> tuple[object, Exception | None]:
        """Handle requests until a response arrives, and return its result and exception.

        A disconnection or a malformed message ends the process, since a test could catch an exception and pass.
        """
        try:
            while True:
                message_type, node = parse_json(self._reader.readline().decode())
                if message_type == "result":
                    return self.decode(node), None
                if message_type == "error":
                    return None, _build_exception(*self.decode(node))
                self._serve_request(*self.decode(node))
        except BaseException:
            os._exit(1)

    def send_message(self, message_type: str, value: object) -> None:
        """Send `value`. End the process if it cannot be encoded or the peer has disconnected."""
        try:
            self._writer.write(format_json([message_type, self.encode(value)]).encode() + b"\n")
            self._writer.flush()
        except BaseException:
            os._exit(1)

    def _serve_request(self, operation: str, *arguments: object) -> None:
        try:
            result = self.handle_request(operation, *arguments)
        except Exception as error:
            self.send_message("error", [type(error), error.args, vars(error)])
        else:
            self.send_message("result", result)


def _build_exception(cls: type[Exception], arguments: tuple[object, ...], attributes: dict[str, object]) -> Exception:
    if not (isinstance(cls, type) and issubclass(cls, Exception)):
        raise TypeError(f"{cls!r} is not an exception class.")
    error = cls.__new__(cls)
    error.args = arguments
    vars(error).update(attributes)
    return error
