"""Run code around a module's import, without importing the module early."""

from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

ModuleCallback = Callable[[ModuleType], None]
# Takes the module and the loader's `exec_module`, which it must call.
ImportWrapper = Callable[[ModuleType, ModuleCallback], None]


class ImportHook:
    """A `sys.meta_path` finder that wraps the execution of the modules named in `wrappers`.

    Only the first hook that names a module runs, so two hooks must not share a name.
    """

    def __init__(self, wrappers: Mapping[str, ImportWrapper]) -> None:
        self.wrappers = wrappers

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.wrappers else None
        if spec is not None and spec.loader is not None:
            wrapper, exec_module = self.wrappers[name], spec.loader.exec_module
            spec.loader.exec_module = lambda module: wrapper(module, exec_module)  # type: ignore[method-assign]
        return spec
