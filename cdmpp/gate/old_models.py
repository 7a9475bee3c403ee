"""Find the old version of each model, for `--against`."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cdmpp.e2e.formats.names import ZOO, file_of, has_no_file, split_function
from cdmpp.e2e.formats.python_file import PythonFile, UndefinedNameError
from cdmpp.errors import ModelError
from cdmpp.estimating.model import OpenModel
from cdmpp.gate.git import code_at, model_at
from cdmpp.gate.plan import Gate, place_of

_GIT = "git:"


class OldModels:
    def __init__(self, against: str, gates: Sequence[Gate], opened: OpenModel | None = None) -> None:
        self._against, self._gates, self._opened = against, gates, opened
        self._is_revision = against.lower().startswith(_GIT)
        self._copies: list[tempfile.TemporaryDirectory[str]] = []
        self._is_folder = not opened and Path(against).expanduser().is_dir()

    def open(self, new: OpenModel) -> OpenModel | None:
        """None for a model that the revision lacks, if budgets hold it instead."""
        model = new.label
        if not self._is_revision and not self._is_folder:
            return self._opened or OpenModel(self._against)
        if has_no_file(model):
            return new
        if not self._is_revision:
            return self._from_folder(new)
        if old := self._from_revision(model):
            return old
        if all(gate.budget_ms for gate in self._gates if gate.model == model):
            return None
        raise ModelError(f"--against: {self._against} has no old version of {model}. Give a new model a budget.")

    def refuse_self_comparison(self) -> None:
        """Such a check could never fail. The zoo's networks may stand beside real models, or under a budget."""
        if not self._is_revision and not self._is_folder:
            for gate in (gate for gate in self._gates if _is_same(gate.model, self._against)):
                raise ModelError(f"--against {self._against} is {gate.model} itself. Give its old version, or git:REV.")
        elif all(has_no_file(gate.model) and not gate.budget_ms for gate in self._gates):
            model = self._gates[0].model
            owner = "zoo" if model.lower().startswith(ZOO) else "Hub"
            raise ModelError(f"--against: {self._against} has no old version of the {owner}'s {model}.")

    def _from_revision(self, model: str) -> OpenModel | None:
        """Old code runs from a copy, which stays for as long as the module may be traced again."""
        self._copies.append(copy := tempfile.TemporaryDirectory(prefix="cdmpp-"))
        revision, label = self._against[len(_GIT) :], f"{model} at {self._against}"
        path, function = split_function(model)
        folder = Path(copy.name)
        old = code_at(revision, path, function, folder) if function else model_at(revision, model, folder)
        try:
            return OpenModel(old, label=label) if old else None
        except UndefinedNameError:
            return None
        except ModelError as error:
            raise ModelError(str(error).replace(str(old), label)) from None
        finally:
            if not function:
                self._copies.pop().cleanup()

    def _from_folder(self, new: OpenModel) -> OpenModel:
        path, function = split_function(old := self._in_folder(new))
        if not function:
            return OpenModel(old)
        return OpenModel(PythonFile(Path(path), function, (Path(self._against).expanduser(),), newer=Path.cwd()))

    def _in_folder(self, new: OpenModel) -> str:
        """It holds the old models at the paths that the new ones have from here, or else by names that are unique."""
        folder, own = Path(self._against).expanduser(), Path(place_of(new.label))
        paths = [] if (relative := Path(os.path.relpath(own))).parts[:1] == ("..",) else [folder / relative]
        if {place_of(gate.model) for gate in self._gates if Path(gate.model).name == own.name} == {str(own)}:
            paths.append(folder / own.name)
        if new.network.decodes and (folder / "config.json").is_file():  # The folder is itself a language model.
            paths.append(folder)
        for path in paths:
            if Path(file_of(str(path))).exists() and not _is_same(str(path), new.label):
                return os.path.normpath(path)
        raise ModelError(f"--against: the folder {self._against} has no old version of {new.label}.")


def _is_same(first: str, second: str) -> bool:
    if has_no_file(first) or has_no_file(second):
        return place_of(first).replace("_", "") == place_of(second).replace("_", "")
    paths = (Path(model).expanduser() for model in (first, second))
    one, other = ((path / "config.json" if path.is_dir() else path).resolve() for path in paths)
    return one == other
