"""Names that pickles can rely on, and code that runs once another library is imported."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def publish(package: str, *pickled: Any) -> None:
    """Pickle these objects, and the package's public classes, under the package's name. So files can move."""
    names = vars(sys.modules[package])
    public = [names[name] for name in names["__all__"] if isinstance(names.get(name), type)]
    for one in (*public, *pickled):
        one.__module__, names[one.__name__] = package, one


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back with the module: now if it is loaded, or else as soon as someone has imported it."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """It lets the other finders find one module, and adds the callback to that module's loader."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name, self.callback, self.is_searching = name, callback, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = loader = copy.copy(spec.loader)  # one loader may serve many modules
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                self.callback(module)

            loader.exec_module = execute_and_call_back
        return spec
