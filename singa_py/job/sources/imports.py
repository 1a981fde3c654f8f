"""Runs a job's Python file, and the user's own modules that it imports, from recorded texts.

They become modules of a private package. So two runs can each have their own `layers.py` in one
process, and what runs is the text that was fingerprinted, never cached bytecode.
"""

import ast
import builtins
import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_NUMBERS = itertools.count()
# The script's folder and PYTHONPATH come before the standard library, and installed packages after.
_INSTALLED = set(itertools.dropwhile(os.path.dirname(os.__file__).__ne__, sys.path))


def _user_folders() -> list[Path]:
    """The folders of `sys.path` that hold no installed packages."""
    folders = [Path(entry).absolute() for entry in sys.path if entry not in _INSTALLED]
    return [x for x in folders if "-packages" not in x.name and not any(x.glob("*.dist-info"))]


def is_users_module(module: ModuleType) -> bool:
    """Whether a job that imports the module would run, and keep, a copy of its own."""
    top = module.__name__.partition(".")[0]
    files = _files_of(module.__name__)
    return top != "singa_py" and any(_found(files, folder) for folder in _user_folders())


def _files_of(module: str) -> list[str]:
    """Where a module may be, in Python's order of preference."""
    stem = module.replace(".", "/")
    return [f"{stem}/__init__.py", f"{stem}.py"]


def _found(files: list[str], folder: Path) -> list[str]:
    return [file for file in files if os.path.isfile(folder / file)]


class OwnModules:
    """A finder and loader for `sys.meta_path`.

    If `path` is in a run's copy, `original` is the file that was copied. Modules then come from the
    copy alone, and their `__file__` is beside the original, where their data files are.
    With `shares`, a module that Python can import by itself is left to Python.
    """

    def __init__(self, path: Path, text: str, original: Path | None, shares: bool) -> None:
        self.texts = {path.name: text}
        """Each file's text, by its path from the folder that it is imported from."""
        self.paths = {path.name: path}
        self.shared: set[str] = set()
        """The user's modules that were left to Python."""
        self._path, self._original, self._shares = path, original, shares
        self._package = f"_singa_py_job_{next(_NUMBERS)}"
        self._roots = {path.stem: path.parent}
        self._is_complete = False
        self._builtins = vars(builtins) | {"__import__": self._import}

    def run(self) -> ModuleType:
        """Run the file. Then `texts` is complete, with modules that only functions import."""
        sys.meta_path.insert(0, self)
        package = sys.modules[self._package] = ModuleType(self._package)
        package.__path__ = [str((self._original or self._path).parent)]
        name = f"{self._package}.{self._path.stem.replace('.', '_')}"
        module = importlib.util.module_from_spec(self._spec(name, self._path.name))
        sys.modules[name] = module
        self.exec_module(module)
        scanned: set[str] = set()
        while waiting := sorted(self.texts.keys() - scanned):
            scanned.update(waiting)
            for file in waiting:
                self._scan(file)
        self._is_complete = True
        return module

    def forget(self) -> None:
        sys.meta_path.remove(self)
        for name in [name for name in sys.modules if name.partition(".")[0] == self._package]:
            del sys.modules[name]

    def is_unchanged(self) -> bool:
        with suppress(OSError, ValueError, SyntaxError):
            return all(self._read(path) == self.texts[file] for file, path in self.paths.items())
        return False

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = fullname.partition(".")
        if package != self._package:
            return None
        for file in _files_of(module):
            if file in self.texts:
                return self._spec(fullname, file)
        if any(file.startswith(module.replace(".", "/") + "/") for file in self.texts):
            return ModuleSpec(fullname, None, is_package=True)  # a folder with no __init__.py
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        file = module.__spec__.loader_state
        vars(module)["__builtins__"] = self._builtins
        exec(compile(self.texts[file], self.paths[file], "exec"), vars(module))

    def _spec(self, name: str, file: str) -> ModuleSpec:
        place = self._original.parent / file if self._original else self.paths[file]
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=str(place), loader_state=file)
        spec.has_location = True
        if file.endswith("/__init__.py"):
            spec.submodule_search_locations = [str(place.parent)]
        return spec

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """What an import statement calls in the user's modules."""
        if not self._is_complete:
            package = globals["__package__"].split(".")[1:] if level else []
            self._record(package, level, name, fromlist or ())
        top = name.partition(".")[0]
        if level or top not in self._roots:
            return builtins.__import__(name, globals, locals, fromlist, level)
        found = builtins.__import__(f"{self._package}.{name}", fromlist=fromlist)
        return found if fromlist else sys.modules[f"{self._package}.{top}"]

    def _scan(self, file: str) -> None:
        # A file that cannot be read or parsed fails if it is ever imported, and not before.
        with suppress(SyntaxError, ValueError, OSError):
            for node in ast.walk(ast.parse(self.texts[file])):
                if isinstance(node, ast.Import):
                    for alias in node.names:
                        self._record([], 0, alias.name, ())
                elif isinstance(node, ast.ImportFrom):
                    members = [alias.name for alias in node.names]
                    self._record(file.split("/")[:-1], node.level, node.module or "", members)

    def _record(self, package: list[str], level: int, name: str, members: Sequence[str]) -> None:
        """Read the user's files that an import statement in `package` may run."""
        parts = package[: len(package) + 1 - level] if level else []
        parts += name.split(".") if name else []
        if not parts:  # from . import a, b
            for member in members:
                self._record([], 0, member, ())
            return
        top = parts[0]
        if top in sys.stdlib_module_names or top in ("singa_py", "__main__"):
            return
        modules = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        modules += [f"{modules[-1]}.{member}" for member in members]
        files = [file for module in modules for file in _files_of(module)]
        if top in self._roots:
            folders = [self._roots[top]]
        elif self._is_left_to_python(top, files):
            beside = (self._original or self._path).parent
            if any(_found(files, folder) for folder in (beside, *_user_folders())):
                self.shared.add(top)
            return
        else:
            folders = [self._path.parent, *([] if self._original else _user_folders())]
        for folder in folders:
            if found := _found(files, folder):
                self._roots[top] = folder
                for file in found:
                    if file not in self.texts:
                        self.texts[file] = self._read(folder / file)
                        self.paths[file] = folder / file
                return

    def _is_left_to_python(self, top: str, files: list[str]) -> bool:
        if not self._shares or (self._original and _found(files, self._path.parent)):
            return False
        return top in sys.modules or importlib.util.find_spec(top) is not None

    def _read(self, path: Path) -> str:
        if self._original:  # a copy is UTF-8, whatever its first line says
            return path.read_text(encoding="utf-8")
        return importlib.util.decode_source(path.read_bytes())
