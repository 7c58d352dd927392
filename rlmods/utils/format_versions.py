"""Version numbers of the stored file formats. Changing one requires a migration and a fixture in test/fixtures."""

from pathlib import Path

from rlmods.utils.errors import InputError

CHECKPOINT_FORMAT = 1
ROLLOUT_FORMAT = 2
READABLE_ROLLOUT_FORMATS = (1, 2)
HEADS_FORMAT = 1
ACTOR_CRITIC_FORMAT = 1


def check_format(path: str | Path, version: object, *supported_versions: int | str) -> None:
    """Raise `InputError` unless `version`, which was read from `path`, is one of `supported_versions`."""
    if version not in supported_versions:
        supported = " and ".join(map(str, supported_versions))
        raise InputError(f"{path} has format {version}. This rlmods reads format {supported}.")
