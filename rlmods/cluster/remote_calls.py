"""Type-checked calls of actor methods, and the classification of their errors."""

from collections.abc import Callable
from typing import Concatenate

from ray import ObjectRef
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError


def call_remote[Actor, **P](
    handle: ActorHandle, method: Callable[Concatenate[Actor, P], object], /, *args: P.args, **kwargs: P.kwargs
) -> ObjectRef:
    """Call `method` on an actor. Unlike in `handle.method.remote(...)`, mypy checks the name and the arguments."""
    return getattr(handle, method.__name__).remote(*args, **kwargs)


def call_after_restart[Actor, **P](
    handle: ActorHandle, method: Callable[Concatenate[Actor, P], object], /, *args: P.args, **kwargs: P.kwargs
) -> ObjectRef:
    """Call `method` as `call_remote` does. If the actor is dead or dies, Ray repeats the call once it has restarted."""
    return getattr(handle, method.__name__).options(max_task_retries=-1).remote(*args, **kwargs)


def is_actor_failure(error: BaseException) -> bool:
    """Return whether `error` means that an actor died or timed out, rather than that its code raised an exception."""
    return isinstance(error, RayError) and not isinstance(error, RayTaskError)


def unwrap_error(error: BaseException) -> BaseException:
    """Return the exception that an actor's code raised, with the actor's traceback attached as a note."""
    if not isinstance(error, RayTaskError):
        return error
    cause = unwrap_error(error.cause)
    cause.add_note(f"In a worker:\n{error}")
    return cause
