"""The tool interface, and Python functions as tools."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensordict import TensorDict

from rlmods.chat.messages import ToolSchema
from rlmods.envs.tools.tool_threads import ToolThreads
from rlmods.utils.concurrency import maybe_await
from rlmods.utils.errors import InputError

type ToolFunction = Callable[..., object]


class ToolError(Exception):
    """Raised by a tool to report an error to the model, which receives `Error: <message>`.

    Example:
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import ChatEnv, ToolError, Tools
        >>> from rlmods.testing import ScriptedSampler
        >>> def get_price(item: str) -> float:
        ...     raise ToolError(f"Unknown item: {item}")
        >>> call = '<tool_call>{"name": "get_price", "arguments": {"item": "tea"}}</tool_call>'
        >>> env = ChatEnv(["How much is tea?"], [Tools([get_price])])
        >>> (batch,) = Collector(env, ScriptedSampler([call, "I do not know."]), group_size=1)
        >>> batch["history"][0][-2]["content"]
        'Error: Unknown item: tea'
    """


class Tool:
    """Base class of tools: a function schema in OpenAI's format, and a coroutine that executes a call."""

    has_timeout = False
    """Whether the tool enforces a timeout itself, so that the `timeout` of `Tools` does not apply."""

    def __init__(self, schema: ToolSchema) -> None:
        self.schema = schema
        self.name: str = schema["function"]["name"]

    async def __call__(self, arguments: Mapping[str, object], episode: TensorDict) -> object:
        """Return a string, or a value that `Tools` serializes as JSON."""
        raise NotImplementedError


class FunctionTool(Tool):
    """A synchronous or async function as a tool. Arguments are validated against its type hints.

    A parameter named `episode` is omitted from the schema, and receives the episode's TensorDict.
    """

    def __init__(self, fn: ToolFunction, name: str | None = None) -> None:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        self.fn = fn
        self._takes_episode = "episode" in inspect.signature(fn).parameters
        unwrapped = fn.func if isinstance(fn, partial) else fn
        name = name or str(getattr(unwrapped, "__name__", type(unwrapped).__name__))
        if not name.isidentifier():
            raise InputError(f"A tool needs a name that is an identifier, not {name!r}. Define the function with def.")
        try:
            # The schema generator of transformers supports no enums or dataclasses, and requires a description of
            # every parameter.
            config = ConfigDict(coerce_numbers_to_str=True)
            self._validator: TypeAdapter[dict[str, object]] = TypeAdapter(_make_validation_stub(fn), config=config)
            parameters = self._validator.json_schema()
        except (PydanticUserError, InputError) as error:
            raise InputError(f"Cannot build the schema of the tool {name!r}: {error}") from error
        super().__init__(_build_schema(name, inspect.getdoc(unwrapped) or "", parameters))
        self._threads = ToolThreads(name)

    async def __call__(self, arguments: Mapping[str, object], episode: TensorDict) -> object:
        from pydantic import ValidationError

        try:
            validated = self._validator.validate_python(arguments)
        except ValidationError as error:
            messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            raise ToolError(f"Bad arguments. {'; '.join(messages)}.") from error
        if self._takes_episode:
            validated["episode"] = episode
        call = partial(self.fn, **validated)
        result = call() if inspect.iscoroutinefunction(self.fn) else await self._threads.run(call)
        return await maybe_await(result)


def _build_schema(name: str, docstring: str, parameters: dict[str, Any]) -> ToolSchema:
    """Combine pydantic's JSON schema of the `parameters` with the descriptions in a Google-style `docstring`."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    summary, descriptions, _ = parse_google_format_docstring(docstring)
    del parameters["additionalProperties"]
    for parameter_name, parameter_schema in parameters["properties"].items():
        parameter_schema.pop("title", None)
        if parameter_name in descriptions:
            parameter_schema["description"] = descriptions[parameter_name]
    return {"type": "function", "function": {"name": name, "description": summary or name, "parameters": parameters}}


def _make_validation_stub(fn: ToolFunction) -> Any:
    """Return a function that has the parameters of `fn` that the model may set, and returns its arguments."""
    hidden_names = ["episode", *(fn.keywords if isinstance(fn, partial) else ())]
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(fn, eval_str=True).parameters.values()
        if parameter.name not in hidden_names
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if untyped_names := [parameter.name for parameter in parameters if parameter.annotation is parameter.empty]:
        raise InputError(f"The parameter {untyped_names[0]} is missing a type hint.")

    def return_arguments(**arguments: object) -> dict[str, object]:
        return arguments

    return_arguments.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return_arguments.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return return_arguments
