"""The secret that a farm's workers share with their owner's runs, in a file that only the owner can read."""

import contextlib
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from cdmpp.errors import DataError
from cdmpp.zoo.calibrated import devices_folder

_RANDOM_BYTES = 32
_FORM = re.compile(rb"[0-9a-f]{%d}" % (2 * _RANDOM_BYTES))


def secret_path() -> Path:
    return devices_folder().with_name("farm-secret")


def read_secret() -> bytes:
    """It is made on first use. Of several processes that make one at once, the first wins, and all read that."""
    path = secret_path()
    try:
        if not path.exists():
            _write(secrets.token_hex(_RANDOM_BYTES).encode(), path, _link_unless_taken)
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise DataError(f"The farm's secret, {path}, belongs to another user. Use a CDMPP_HOME of your own.")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise DataError(
                f"The farm's secret, {path}, is open to other users. Delete it to get a new one,"
                " or run `chmod 600` on it if nobody can have read it."
            )
        secret = path.read_bytes().strip()
    except OSError as error:
        raise DataError(f"Cannot read the farm's secret, {path}: {error.strerror}.") from None
    if not _FORM.fullmatch(secret):
        raise DataError(f"The farm's secret, {path}, is damaged. Delete it to get a new one.")
    return secret


def set_secret(secret: bytes) -> None:
    if not _FORM.fullmatch(secret := secret.strip()):
        raise DataError("That is not what `cdmpp farm secret` prints, so the secret stays as it was.")
    _write(secret, secret_path(), os.replace)


def _write(secret: bytes, path: Path, put_in_place: Callable[[Path, Path], None]) -> None:
    """The file is whole and private before it gets its name."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".cdmpp-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(stat.S_IRUSR | stat.S_IWUSR)
            draft.write_bytes(secret + b"\n")
            put_in_place(draft, path)
    except OSError as error:
        raise DataError(f"Cannot write the farm's secret, {path}: {error.strerror}.") from None


def _link_unless_taken(draft: Path, path: Path) -> None:
    with contextlib.suppress(FileExistsError):
        path.hardlink_to(draft)
