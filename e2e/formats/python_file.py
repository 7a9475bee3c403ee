"""Run the Python file of FILE.py:NAME, so that two versions of one project can be open in one process."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from cdmpp.errors import ModelError, suggestion


class UndefinedNameError(ModelError):
    """The file runs, but has nothing under the name."""


@dataclass(frozen=True)
class PythonFile:
    path: Path
    name: str  # of the function, or of the pair of a module and its inputs
    roots: tuple[Path, ...]  # where its imports are looked for, after its own folder
    newer: Path | None = None  # for an old version, the folder of the new one, from which it must import nothing
    _own: dict[str, ModuleType] = field(default_factory=dict)  # the project's modules that it has imported

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    @contextlib.contextmanager
    def imports(self) -> Iterator[None]:
        """Meanwhile the file's own imports are in place. What it prints goes to stderr, clear of the results."""
        known, search_path, writes, argv = set(sys.modules), sys.path[:], sys.dont_write_bytecode, sys.argv
        sys.modules.update({name: module for name, module in self._own.items() if name not in known})
        sys.path[:0] = [str(folder) for folder in (self._package()[0], self.path.parent.absolute(), *self.roots)]
        sys.dont_write_bytecode, sys.argv = True, [str(self.path)]
        importlib.invalidate_caches()
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            fresh = [name for name in sys.modules.keys() - known if name.partition(".")[0] not in known]
            own = [name for name in fresh if not _is_installed(sys.modules.get(name.partition(".")[0]))]
            self._own.update({name: sys.modules.pop(name) for name in own})
            sys.path[:], sys.dont_write_bytecode, sys.argv = search_path, writes, argv
        self._refuse_newer_code()

    def read(self) -> object:
        """Run the file afresh, and return what it has under the name. Call this inside `imports`."""
        if not self.path.is_file():
            raise ModelError(f"The model file {self.path} does not exist.")
        for name in self._own:
            sys.modules.pop(name, None)
        self._own.clear()
        package = self._package()[1]
        if package:
            importlib.import_module(package)
        name = f"{package}.{self.path.stem}" if package else f"cdmpp_model_{self.path.stem.replace('.', '_')}"
        spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(self.path.absolute())))
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # A cached compilation could be of an edit made within the same second.
        exec(compile(self.path.read_bytes(), self.path.absolute(), "exec", dont_inherit=True), vars(module))
        if not hasattr(module, self.name):
            raise UndefinedNameError(f"{self.path} defines no '{self.name}'.{suggestion(self.name, vars(module))}")
        return getattr(module, self.name)

    def _package(self) -> tuple[Path, str]:
        """The folder above the file's outermost package, and the name of its innermost. Relative imports need both."""
        folder, names = self.path.parent.absolute(), list[str]()
        while (folder / "__init__.py").is_file() and folder.name.isidentifier():
            folder, names = folder.parent, [folder.name, *names]
        return folder, ".".join(names)

    def _refuse_newer_code(self) -> None:
        """An editable install leads to the work tree, and the check would compare the new code with itself."""
        for name, module in self._own.items():
            file = Path(getattr(module, "__file__", None) or self.path).resolve()
            is_old = any(file.is_relative_to(root.resolve()) for root in (self.path.parent, *self.roots))
            if self.newer and file.is_relative_to(self.newer.resolve()) and not is_old:
                raise ModelError(f"The old {self} imports {name} from {file}, which is new code. Use --baseline.")


def _is_installed(package: ModuleType | None) -> bool:
    """Libraries stay imported. So does whatever has no folder, such as a built-in module."""
    attributes = getattr(package, "__dict__", {})
    place = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    if not place or Path(place).is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(_holds_libraries(folder) for folder in Path(place).parents)


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    """Wherever pip installs a package, it leaves its metadata beside it."""
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))
