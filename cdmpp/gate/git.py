"""Models as they were at a git revision. Nothing is checked out, and nothing is fetched."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

from cdmpp.e2e.formats.python_file import PythonFile
from cdmpp.errors import ModelError
from cdmpp.zoo.language_models.quantisation import SIDE_FILES

_CONFIG = "config.json"
_CODE_SUFFIXES = (".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")
_LARGEST_CODE_FILE = 1 << 20  # bytes
_LONGEST_POINTER = 1024  # bytes, by the specification of Git LFS
_POINTER = re.compile(
    rb"version https://git-lfs\S+\s.*^oid sha256:([0-9a-f]{64})\s+size (\d+)", re.DOTALL | re.MULTILINE
)


def model_at(revision: str, model: str, folder: Path) -> Path | None:
    """Copy a model into an empty folder. None if the revision lacks it.

    An estimate reads no external data of an ONNX model, so that stays in git.
    """
    path = Path(os.path.abspath(Path(model).expanduser()))  # noqa: PTH100
    tree = _tree_at(revision, path if path.is_dir() else path.parent)
    name = tree.former_name(tree.name_of(path / _CONFIG if path.is_dir() else path))
    if not tree.copy(name, folder / name.name):
        return None
    if name.name == _CONFIG:
        for side_file in SIDE_FILES:
            tree.copy(name.with_name(side_file), folder / side_file)
    return folder / name.name


def code_at(revision: str, path: str, function: str, folder: Path) -> PythonFile | None:
    """Copy a revision's Python code, and the settings that it may read, into an empty folder. None without the file.

    The old file may import any part of the project, and has to get that part as it was then.
    """
    file = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    tree = _tree_at(revision, file.parent)
    name = tree.former_name(tree.name_of(file))
    tree.copy_all(_CODE_SUFFIXES, folder)
    if not (folder / name).is_file():
        return None
    places = [Path(place).resolve() for place in (".", *sys.path)]
    roots = [folder / place.relative_to(tree.top) for place in places if place.is_relative_to(tree.top)]
    return PythonFile(folder / name, function, (*roots, folder), newer=tree.top)


def _start(folder: Path, *arguments: str) -> "subprocess.Popen[bytes]":
    # A hook's GIT_DIR would make any folder the top of the work tree. A partial clone would fetch what it lacks.
    env = {name: value for name, value in os.environ.items() if name != "GIT_DIR"} | {"GIT_NO_LAZY_FETCH": "1"}
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(["git", *arguments], cwd=folder, env=env, stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise ModelError(f"--against git:REV cannot run git: {error.strerror}.") from None


def _git(folder: Path, *arguments: str, may_fail: bool = False) -> str:
    process = _start(folder, *arguments)
    output, errors = map(os.fsdecode, process.communicate())
    if process.returncode and not may_fail:
        reason = errors.strip().partition("\n")[0].removeprefix("fatal: ")
        raise ModelError(f"--against: git fails in {folder}: {reason}")
    return "" if process.returncode else output.removesuffix("\n")


def _tree_at(revision: str, folder: Path) -> "_Tree":
    top = Path(_git(folder, "rev-parse", "--show-toplevel"))
    outer = _git(top, "rev-parse", "--show-superproject-working-tree")
    if outer and not Path.cwd().is_relative_to(top):  # The revision is the outer project's, which pins the submodule.
        parent = _tree_at(revision, Path(outer))
        revision = _git(parent.top, "rev-parse", f"{parent.commit}:{parent.name_of(top)}")
    commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", may_fail=True)
    if not commit:
        raise ModelError(
            f"--against: the repository {top} has no revision '{revision}'. A shallow clone must fetch it."
        )
    return _Tree(top, commit)


class _Tree:
    def __init__(self, top: Path, commit: str) -> None:
        self.top, self.commit = top, commit

    def name_of(self, path: Path) -> PurePosixPath:
        """Links within the repository stay in the name, since they may have led elsewhere at the revision."""
        for folder in reversed(path.parents):
            if folder.resolve() == self.top:
                return PurePosixPath(path.relative_to(folder).as_posix())
        return PurePosixPath((path.parent.resolve() / path.name).relative_to(self.top).as_posix())

    def former_name(self, name: PurePosixPath) -> PurePosixPath:
        renames = ("--cached", "--find-renames", "--diff-filter=R", "--name-status", "-z")
        fields = _git(self.top, "diff-index", *renames, self.commit, "--").split("\0")
        return PurePosixPath(dict(zip(fields[2::3], fields[1::3], strict=True)).get(str(name), name))

    def copy(self, name: PurePosixPath, target: Path) -> bool:
        """Whether the revision has such a file."""
        asked = os.fsencode(f"{self.commit}:{name}\n")
        answer, _ = _start(self.top, "cat-file", "--batch-check", "--follow-symlinks").communicate(asked)
        if not (blob := re.fullmatch(rb"([0-9a-f]+) blob (\d+)\n", answer)):
            return False
        with _start(self.top, "cat-file", "blob", blob[1].decode()) as process, target.open("wb") as file:
            assert process.stdout
            shutil.copyfileobj(process.stdout, file)
        if process.returncode:
            raise ModelError(f"--against: git cannot read {name} of {self.commit}.")
        if int(blob[2]) < _LONGEST_POINTER and (pointer := _POINTER.match(target.read_bytes())):
            target.unlink()
            target.symlink_to(self._lfs_object(name, pointer[1].decode(), int(pointer[2])))
        return True

    def copy_all(self, suffixes: tuple[str, ...], folder: Path) -> None:
        """The small files with these suffixes. A link becomes a copy of what it leads to within the revision."""
        names = []
        for entry in filter(None, _git(self.top, "ls-tree", "-r", "-l", "-z", self.commit).split("\0")):
            fields, _, name = entry.partition("\t")
            is_small = (size := fields.split()[-1]).isdecimal() and int(size) <= _LARGEST_CODE_FILE
            if is_small and name.endswith(suffixes) and "\n" not in name and ".." not in name.split("/"):
                names.append(name)
        asked = os.fsencode("".join(f"{self.commit}:{name}\n" for name in names))
        answers = io.BytesIO(_start(self.top, "cat-file", "--batch", "--follow-symlinks").communicate(asked)[0])
        for name in names:
            *kinds, length = answers.readline().split() or [b""]
            content = answers.read(int(length) + 1)[:-1] if length.isdigit() else b""
            if kinds[-1:] == [b"blob"]:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)

    def _lfs_object(self, name: PurePosixPath, oid: str, size: int) -> Path:
        store = _git(self.top, "config", "--path", "lfs.storage", may_fail=True) or "lfs"
        path = self.top / _git(self.top, "rev-parse", "--git-common-dir") / store / "objects" / oid[:2] / oid[2:4] / oid
        if not path.is_file() or path.stat().st_size != size:
            fetch = shlex.join(["git", "lfs", "fetch", "origin", self.commit, f"--include={name}"])
            raise ModelError(f"--against: the old {name} is in Git LFS, and not in this clone. Get it with: {fetch}")
        return path
