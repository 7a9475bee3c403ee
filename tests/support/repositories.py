"""Git repositories for tests, with files in Git LFS as its filter would store them."""

import hashlib
import os
import subprocess
from pathlib import Path


def git(*arguments, folder="."):
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder="."):
    git("init", folder=folder), git("add", "--all", folder=folder), git("commit", "-m", "Change", folder=folder)
    return git("rev-parse", "HEAD", folder=folder)


def move_to_lfs(path, store):
    """Leave a pointer in the file's place, and return the object."""
    data = Path(path).read_bytes()
    oid = hashlib.sha256(data).hexdigest()
    stored = Path(store, "objects", oid[:2], oid[2:4], oid)
    stored.parent.mkdir(parents=True), stored.write_bytes(data)
    Path(path).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(data)}\n")
    return stored
