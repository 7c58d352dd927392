"""The package's exceptions, and argument checks that raise `InputError`."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from rlmods.utils.terminal import sanitize_text


class InputError(ValueError):
    """An error in the data, options or components that were passed in. The command prints it without a traceback.

    Example:
        >>> from rlmods import InputError, Run
        >>> try:
        ...     Run("my-run", keep_checkpoints=0)
        ... except InputError as error:
        ...     print(error)
        keep_checkpoints must be at least 1, not 0.
    """

    def __str__(self) -> str:
        """Return the sanitized message, since it may quote data, a model, a server or user code."""
        return sanitize_text(super().__str__())


class WorkerLost(RuntimeError):
    """Requests cannot continue, because the worker processes that they need have died.

    A collector handles this error by waiting for the workers to restart.

    Example:
        >>> from rlmods import WorkerLost
        >>> from rlmods.testing import ScriptedSampler
        >>> def fail(prompt):
        ...     raise WorkerLost("All replicas have died.")
        >>> try:
        ...     ScriptedSampler(fail).generate("Hello")
        ... except WorkerLost as error:
        ...     print(error)
        All replicas have died.
    """


class LearnerLost(RuntimeError):
    """A learner worker has died or timed out, and its state is lost.

    `train` handles this error by restarting the workers from the last checkpoint. A custom loop does so with
    `Run.resume`.

    Example:
        >>> import torch
        >>> from rlmods import LearnerLost, Run
        >>> learner = torch.nn.Linear(1, 1)  # Represents a RayLearner.
        >>> with Run("recovered-run") as run:
        ...     run.log({"loss": 1.0})
        ...     checkpoint_dir = run.save(learner=learner)
        ...     try:
        ...         run.log({"loss": 0.5})
        ...         raise LearnerLost("Worker 0 has died.")
        ...     except LearnerLost:
        ...         print("Resumed from step", run.resume(learner=learner))
        Resumed from step 1
    """


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest match of `name` in `valid_names`, or "" if none is close."""
    matches = get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless `value`, of the option `name`, is in `choices`."""
    if value in choices:
        return
    choice_names = [str(choice) for choice in choices]
    if "," in str(value):
        hint = " Several are written [a,b], or swept as name=a,b."
    else:
        hint = suggest_closest_name(str(value), choice_names)
    raise InputError(f"{name} must be one of {', '.join(choice_names)}, not {value!r}.{hint}")


def check_at_least(minimum: float, /, **values: float | None) -> None:
    """Raise `InputError` if a value is NaN or below `minimum`. None, which disables an option, is valid."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}.")


def check_fraction(**values: float) -> None:
    """Raise `InputError` unless each value is in [0, 1]."""
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be between 0 and 1, not {value}.")


def check_context_length(input_length: int, required_length: int, context_length: int | None) -> None:
    """Raise `InputError` if `input_length` is 0 or `required_length` exceeds `context_length`, all in tokens."""
    if not input_length:
        raise InputError("The model needs at least one token of input, but a row is empty.")
    if context_length and required_length > context_length:
        raise InputError(f"A row needs {required_length} tokens, but the model's context holds {context_length}.")


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block into an `InputError` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f'{error}. Install it with: pip install ".[{extra}]"') from error


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Prefix the message of an `InputError` in the block with `location`, such as a file name and row number."""
    try:
        yield
    except InputError as error:
        error.args = (f"{location}: {error}",)
        raise
