"""Rejection of options that a run would ignore."""

from rlmods.config.fields import get_option_value, list_options
from rlmods.config.schema import RunConfig
from rlmods.config.scopes import RunTraits
from rlmods.utils.errors import InputError


def create_unused_option_error(name: str, reason: str) -> InputError:
    return InputError(f"{name} would have no effect, since {reason}.")


def is_overridden(config: RunConfig, name: str) -> bool:
    """Return whether the option `name` differs from the recipe's default."""
    return bool(get_option_value(config, name) != get_option_value(config.create_defaults(), name))


def check_scopes(config: RunConfig, traits: RunTraits) -> None:
    """Raise `InputError` for the first overridden option that has an inactive scope."""
    defaults = config.create_defaults()
    for name, option in list_options(config).items():
        if get_option_value(config, name) == get_option_value(defaults, name):
            continue
        for scope in option.spec.scopes:
            if not scope.is_active(config, traits):
                raise create_unused_option_error(name, scope.reason.format(recipe=config.recipe))


def check_default(config: RunConfig, name: str, reason: str) -> None:
    """Raise `InputError` if `name` is overridden. This is for conditions that only a built component reveals."""
    if is_overridden(config, name):
        raise create_unused_option_error(name, reason)
