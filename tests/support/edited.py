"""Run the command line of a copy of the package, with the edits that a contributor would make."""

import os
import shutil
import subprocess
import sys

from helpers import ROOT


def edited_copy(folder, *edits):
    """Each edit is a path in the package, a text, and what replaces that."""
    package = shutil.copytree(ROOT / "cdmpp", folder / "edited/cdmpp")
    for name in ("zoo", "predictor", "e2e", "profiler"):
        shutil.copytree(ROOT / name, package / name, ignore=shutil.ignore_patterns("measurements"))
    for name, old, new in edits:
        text = (package / name).read_text()
        assert old in text, name
        (package / name).write_text(text.replace(old, new, 1))

    def run(arguments, code=0):
        env = os.environ | {"PYTHONPATH": str(package.parent)}
        command = [sys.executable, "-m", "cdmpp", *arguments.split()]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return run
