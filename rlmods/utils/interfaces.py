"""Checks of the interfaces of users' components."""

from typing import TypeIs, get_protocol_members


def implements[T](component: object, protocol: type[T]) -> TypeIs[T]:
    """Return whether `component` has every member of `protocol`.

    Unlike `isinstance`, this finds members that `__getattr__` delegates, as a module from `torch.compile` does.
    """
    return all(hasattr(component, name) for name in get_protocol_members(protocol))


def check_renamed_members(cls: type, **new_names: str) -> None:
    """Raise `TypeError` if `cls` overrides a member under its old name only, because that would be silently ignored.

    Args:
        cls: A user's class.
        **new_names: The current name of each member, by its name in version 0.1.0.
    """
    for old_name, new_name in new_names.items():
        if old_name in vars(cls) and new_name not in vars(cls):
            raise TypeError(f"{cls.__name__}.{old_name} would not be used. Rename it to {new_name}.")
