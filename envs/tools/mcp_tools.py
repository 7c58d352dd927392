"""The tools of a Model Context Protocol server."""

import asyncio
import atexit
import base64
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING

from tensordict import TensorDict

from rlmods.envs.tools.tool import Tool, ToolError
from rlmods.utils.closeable import Closeable
from rlmods.utils.credentials import is_url, redact_text
from rlmods.utils.errors import InputError, require_extra

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import ContentBlock
    from mcp.types import Tool as MCPToolDefinition


class MCPTools(Closeable):
    """The tools of an MCP server, to be passed to `Tools`. All episodes share one connection.

    The constructor connects. `close`, or the end of a `with` block, disconnects.

    Args:
        server: A URL, or the argv of a command that is started and connected to over stdio.
        env: Additional environment variables for the command.
        names: The tools to expose. Defaults to all.
        timeout: Seconds for the server's startup, and for each response.

    Example:
        >>> import sys
        >>> from rlmods.envs import MCPTools, Tools
        >>> source = '''
        ... from mcp.server import MCPServer
        ... server = MCPServer("arithmetic")
        ... @server.tool()
        ... def multiply(a: int, b: int) -> int:
        ...     return a * b
        ... server.run()
        ... '''
        >>> with MCPTools([sys.executable, "-c", source]) as mcp_tools:
        ...     list(Tools([mcp_tools]).tools)
        ['multiply']
    """

    def __init__(
        self,
        server: str | Sequence[str | PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        names: Sequence[str] | None = None,
        timeout: float = 120.0,
    ) -> None:
        with require_extra("mcp"):
            import mcp
            from anyio.from_thread import start_blocking_portal
        if isinstance(server, str) and not is_url(server):
            raise InputError('server must be a URL or an argv list, such as ["python", "server.py"].')
        if isinstance(server, str) and env:
            raise InputError("env applies only to a command, not to the server at a URL.")
        command, *args = map(str, server)
        parameters = mcp.StdioServerParameters(command=command, args=args, env=dict(env or {}))
        self._stack = ExitStack()
        self._client: Client | None = None
        try:
            # The SDK's connection must open and close in one task, so it has a dedicated thread and event loop.
            self._portal = self._stack.enter_context(start_blocking_portal())
            client = mcp.Client(
                server if isinstance(server, str) else mcp.stdio_client(parameters, sys.__stderr__),
                read_timeout_seconds=timeout,
                keep_open_on_network_error=isinstance(server, str),  # Otherwise `close` would raise that error.
            )
            self._client = self._stack.enter_context(self._portal.wrap_async_context_manager(client))
            self._tools = {tool.name: _RemoteTool(tool, self) for tool in self._list_tools(self._client)}
        except Exception as error:
            self.close()
            raise InputError(f"The MCP server did not start or respond ({_describe_error(error)}).") from error
        if missing_names := [name for name in names or () if name not in self._tools]:
            self.close()
            raise InputError(f"The MCP server has no tool {missing_names[0]!r}, only {', '.join(self._tools)}.")
        self._names = names or list(self._tools)
        atexit.register(self.close)

    def __iter__(self) -> Iterator[Tool]:
        return (self._tools[name] for name in self._names)

    def close(self) -> None:
        """Disconnect, and stop the server if this object has started it."""
        atexit.unregister(self.close)
        self._client = None
        self._stack.close()

    async def call(self, name: str, arguments: Mapping[str, object]) -> str:
        """Call the tool `name`, and return its result as text. Raise `ToolError` if the tool reports an error."""
        import mcp

        if self._client is None:
            raise InputError("This MCP server has been closed.")
        try:
            call = partial(self._client.call_tool, name, arguments)
            result = await asyncio.wrap_future(self._portal.start_task_soon(call))
        except mcp.MCPError as error:
            # As a mere tool error, it would let the run continue and train the policy to avoid its tools.
            if error.code == mcp.types.CONNECTION_CLOSED:
                raise InputError(f"The MCP server of the tool {name!r} has stopped.") from error
            raise
        text = "\n".join(map(_format_content_block, result.content))
        if result.is_error:
            raise ToolError(text)
        return text if result.content or result.structured_content is None else json.dumps(result.structured_content)

    def _list_tools(self, client: Client, cursor: str | None = None) -> list[MCPToolDefinition]:
        """Return the tools on the page `cursor` and on all later pages."""
        page = self._portal.call(partial(client.list_tools, cursor=cursor))
        return page.tools + (self._list_tools(client, page.next_cursor) if page.next_cursor else [])


def _describe_error(error: BaseException) -> str:
    """Return the type and the redacted message of `error`, or of the first error in a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return redact_text(f"{type(error).__name__}: {error}")


def _format_content_block(block: ContentBlock) -> str:
    """Return a block's text, the URI of a link or of a binary resource, or else a placeholder such as `[image]`."""
    from mcp import types

    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=resource):
            if (resource.mime_type or "").startswith(("text/", "application/json")):
                with suppress(ValueError):  # Invalid base64 or UTF-8.
                    return base64.b64decode(resource.blob).decode()
            return str(resource.uri)
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type}]"


class _RemoteTool(Tool):
    def __init__(self, tool: MCPToolDefinition, server: MCPTools) -> None:
        function = {"name": tool.name, "description": tool.description or tool.name, "parameters": tool.input_schema}
        super().__init__({"type": "function", "function": function})
        self._server = server

    async def __call__(self, arguments: Mapping[str, object], episode: TensorDict) -> str:
        return await self._server.call(self.name, arguments)
