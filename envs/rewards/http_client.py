"""The HTTP client of remote rewards and judges: retries, failure counting and redaction of credentials."""

import asyncio
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import TypedDict

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt, wait_exponential

from rlmods.envs.rewards.errors import RewardError
from rlmods.envs.rewards.http_pool import ConnectionPool
from rlmods.utils.concurrency import PerLoopSemaphore
from rlmods.utils.credentials import is_redacted, is_url, redact_option, register_secrets
from rlmods.utils.errors import InputError, check_at_least
from rlmods.utils.terminal import sanitize_text

_MISCONFIGURATION_STATUSES = (401, 403, 404, 405)
_INVALID_REQUEST_STATUSES = (400, 413, 422)
_MAX_RETRY_DELAY_SECONDS = 60.0
_MAX_QUOTED_CHARACTERS = 400

type Body = dict[str, object]
type BodyAdapter = Callable[[Body, str], Body | None]
"""Maps a rejected body and the response's text to a body that the server may accept, or to None."""


class RequestError(Exception):
    """One attempt has failed. The message is a predicate whose subject is the server's address.

    `retry_after` is the minimum delay before the next attempt, in seconds.
    """

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RequestRejectedError(RequestError):
    """The server has rejected the request's body, so retrying the same body would fail again."""

    def __init__(self, message: str, response_text: str) -> None:
        super().__init__(message)
        self.response_text = response_text


class ClientOptions(TypedDict, total=False):
    """The keyword arguments of `RetryingClient`."""

    concurrency: int
    headers: Mapping[str, str] | None
    timeout: float
    retries: int
    backoff: float
    max_failures: int


class RetryingClient:
    """Posts JSON to one URL, with exponential backoff. It can be pickled.

    Args:
        url: An http or https URL. Error messages show it without its credentials.
        concurrency: Maximum number of requests in flight.
        headers: Sent with every request.
        timeout: Seconds per attempt.
        retries: Maximum number of attempts after the first.
        backoff: Seconds before the first retry. The delay doubles with each retry, is at least the response's
            `Retry-After`, and is at most 60 seconds.
        max_failures: A request whose attempts all fail gives missing rewards. This many consecutive failed requests
            raise `RewardError`. Requests that were in flight at the same time count as one.
    """

    def __init__(
        self,
        url: str,
        *,
        concurrency: int = 4,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60.0,
        retries: int = 4,
        backoff: float = 0.5,
        max_failures: int = 3,
    ) -> None:
        check_at_least(1, concurrency=concurrency, max_failures=max_failures)
        check_at_least(0, retries=retries, backoff=backoff)
        check_at_least(0.001, timeout=timeout)
        headers = dict(headers or {})
        if is_redacted(url, "url") or is_redacted(headers, "headers"):
            raise InputError("A saved config holds no credentials. Pass the reward's URL and headers again.")
        self.address = redact_option(url)
        self.timeout = timeout
        self.retries = retries
        self.backoff = backoff
        self.max_failures = max_failures
        self._pool = ConnectionPool(headers=_parse_headers(headers), url=_parse_url(url))
        self._semaphore = PerLoopSemaphore(concurrency)
        self._credentials = {"url": url, "headers": headers}
        self._failure_count = 0
        self._last_failure_time = -math.inf

    async def post[T](
        self,
        body: Body,
        parse_response: Callable[[httpx.Response], T],
        reward_count: int,
        adapt_body: BodyAdapter | None = None,
    ) -> T | None:
        """Return the parsed response, or warn and return None if every attempt fails.

        Args:
            body: The JSON body.
            parse_response: Called with a successful response. It may raise `RequestError` to cause a retry.
            reward_count: The number of rewards that depend on this request, for the warning.
            adapt_body: Called if the server rejects the body.
        """
        async with self._semaphore.acquire():
            start_time = time.monotonic()
            try:
                result = await self._post_until_accepted(body, parse_response, adapt_body)
            except RequestError as error:
                cause = f"{self.address} {error}"
                state = "rejects the requests" if isinstance(error, RequestRejectedError) else "is down"
            else:
                self._failure_count = 0
                return result
        if start_time > self._last_failure_time:
            self._failure_count += 1
            self._last_failure_time = time.monotonic()
        if self._failure_count >= self.max_failures:
            raise RewardError(f"The reward server {state}: {self._failure_count} consecutive requests failed. {cause}.")
        warnings.warn(f"{reward_count} rewards are missing: {cause}.", stacklevel=1)
        return None

    async def _post_until_accepted[T](
        self, body: Body, parse_response: Callable[[httpx.Response], T], adapt_body: BodyAdapter | None
    ) -> T:
        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_retryable),
            stop=stop_after_attempt(self.retries + 1),
            wait=self._compute_retry_delay,
            reraise=True,
        )
        while True:
            try:
                return await retrying(self._post_once, body, parse_response)
            except RequestRejectedError as error:
                adapted_body = adapt_body(body, error.response_text) if adapt_body else None
                if not adapted_body:
                    raise
                body = adapted_body

    def _compute_retry_delay(self, state: RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        retry_after = error.retry_after if isinstance(error, RequestError) else 0.0
        return min(_MAX_RETRY_DELAY_SECONDS, max(retry_after, wait_exponential(multiplier=self.backoff)(state)))

    async def _post_once[T](self, body: Body, parse_response: Callable[[httpx.Response], T]) -> T:
        try:
            async with asyncio.timeout(self.timeout):
                response = await self._pool.post(body)
        except TimeoutError:
            raise RequestError(f"did not respond within timeout={self.timeout:g} s") from None
        except httpx.HTTPError as error:  # Its message is omitted, since it may quote a header or the URL.
            raise RequestError(f"could not be reached ({type(error).__name__})") from None
        if response.is_success:
            return parse_response(response)
        description = self._describe_response(response)
        if response.status_code in _MISCONFIGURATION_STATUSES or response.is_redirect:
            raise RewardError(f"The reward server {self.address} {description}. Check its URL and the headers.")
        if response.status_code in _INVALID_REQUEST_STATUSES:
            raise RequestRejectedError(description, response.text)
        retry_after = response.headers.get("retry-after", "")
        raise RequestError(description, int(retry_after) if retry_after.isdecimal() else 0)

    def _describe_response(self, response: httpx.Response) -> str:
        """Return the status and the start of the body. An authentication error's body may quote a part of the key."""
        status = f"returned {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
        if response.status_code in (401, 403) or response.is_redirect:
            return status
        register_secrets(self._credentials)  # Not in the constructor, which unpickling in a worker does not call.
        register_secrets(response.request.headers.get("authorization"), "authorization")
        text = " ".join(sanitize_text(response.text[: 100 * _MAX_QUOTED_CHARACTERS]).split())
        return f"{status}: {text[:_MAX_QUOTED_CHARACTERS].rstrip('.')}" if text else status


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, RequestError) and not isinstance(error, RequestRejectedError)


def _parse_headers(headers: Mapping[str, str]) -> httpx.Headers:
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise InputError(f"The header {name!r} must be one line of ASCII text.")
    return httpx.Headers({name: value.strip() for name, value in headers.items()})


def _parse_url(url: str) -> httpx.URL:
    """Parse `url`. The error does not quote it, since it may contain credentials."""
    try:
        parsed = httpx.URL(url) if is_url(url) else httpx.URL()
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if not parsed.host:
        raise InputError("A reward server's URL must have the form http://host:port/path, or https://host:port/path.")
    return parsed
