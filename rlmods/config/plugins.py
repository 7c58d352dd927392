"""Loading of user-defined components from `file.py:name` references."""

import sys
import zlib
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rlmods.utils.errors import InputError, suggest_closest_name
from rlmods.utils.system_exit import convert_system_exit


class PluginLoader:
    """Imports each file once, so the components of one run share its module state and the next run does not."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def load_component(self, component: object) -> Any:
        """Resolve a `file.py:name` reference, and instantiate a class without arguments. Return objects unchanged."""
        if isinstance(component, str):
            component = self.load(component)
        return component() if isinstance(component, type) else component

    def load_components(self, components: object) -> list[Any]:
        """Apply `load_component` to None, one component or nested lists of them, and return a flat list."""
        if components is None:
            return []
        if isinstance(components, list | tuple):
            return [loaded for component in components for loaded in self.load_components(component)]
        loaded = self.load_component(components)
        return self.load_components(loaded) if isinstance(loaded, list | tuple) else [loaded]

    def load(self, reference: str) -> Any:
        """Return the module attribute that `reference` names as `file.py:name`."""
        filename, _, name = reference.rpartition(":")
        if not filename.endswith(".py"):
            raise InputError(f"{reference!r} must have the form file.py:name.")
        path = Path(filename).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"{reference!r}: there is no file {path}.")
        if path not in self._modules:
            self._modules[path] = _import_file(path)
        module = self._modules[path]
        if not hasattr(module, name):
            raise InputError(f"{filename} defines no {name!r}.{suggest_closest_name(name, dir(module))}")
        return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"_rlmods_plugin_{zlib.crc32(bytes(path)):08x}", path)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Like a script, the file can import modules from its directory.
    with convert_system_exit(path, 'The file is imported, so put script code under `if __name__ == "__main__":`.'):
        spec.loader.exec_module(module)
    return module
