"""Runs in the tests' sandbox: detects changes that the tests make to state that the solution reads."""

import builtins
import sys
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

type Request = tuple[str, *tuple[object, ...]]
"""The name of an operation, and its arguments."""

_ORIGINAL_BUILTINS = {"input": input, "print": print}
_MAX_TRACKED_CONTAINERS = 16


class SharedState:
    """Tracks patched builtins, random seeds and mutated containers.

    Args:
        serialize: Returns equal strings for a container as long as its content is unchanged.
    """

    def __init__(self, serialize: Callable[[object], str]) -> None:
        self._serialize = serialize
        self._containers: deque[tuple[object, str, Request]] = deque(maxlen=_MAX_TRACKED_CONTAINERS)
        self._builtins: dict[str, object] = dict(_ORIGINAL_BUILTINS)
        self._state_getters: dict[str, Callable[[], object]] = {}
        self._seeded_modules: set[str] = set()

    def track_container(self, container: object, request: Request) -> None:
        """Track the copy of a container that `request` read from the solution, as `graph.edges` does."""
        self._containers.append((container, self._serialize(container), request))

    def track_seeds(self, module: ModuleType, get_state: Callable[[], object]) -> None:
        """Wrap `module.seed`, so that the generator's state is sent with the request that follows each call."""
        if module.__name__ in self._state_getters:
            return
        self._state_getters[module.__name__] = get_state
        original_seed = module.seed

        def seed(*args: object, **kwargs: object) -> None:
            original_seed(*args, **kwargs)
            self._seeded_modules.add(module.__name__)

        vars(module)["seed"] = seed

    def collect_updates(self) -> list[Request]:
        """Return the requests that apply the changes since the last call to the solution's process."""
        updates: list[Request] = []
        for name, original in _ORIGINAL_BUILTINS.items():
            if (function := getattr(builtins, name)) is not self._builtins[name]:
                self._builtins[name] = function
                updates.append(("patch_builtin", name, None if function is original else function))
        while self._seeded_modules:
            module_name = self._seeded_modules.pop()
            updates.append(("set_random_state", module_name, self._state_getters[module_name]()))
        for _ in range(len(self._containers)):
            entry = self._containers.popleft()
            is_referenced = sys.getrefcount(entry[0]) > 2  # By more than `entry` and this argument.
            container, previous_content, read_request = entry
            content = self._serialize(container)
            if content != previous_content:
                updates.append(("update_container", container, *read_request))
            if is_referenced:
                self._containers.append((container, content, read_request))
            del container  # The next entry may be for the same container, whose references are counted above.
        return updates
