import json
import os
import shutil

import jsonschema
import pytest
from click.testing import CliRunner

from cdmpp.cli import main
from cdmpp.zoo.calibrated import devices_folder
from helpers import ROOT

STAGES = ("Importing", "Choosing", "Featurising", "Training", "Measuring", "Confirming", "Calibrating", "Tuning")


@pytest.fixture(autouse=True, scope="session")
def _own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDMPP_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("COLUMNS", "80")
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support"), prepend=os.pathsep)  # for worker processes
        yield


@pytest.fixture(autouse=True)
def _no_named_devices(_own_home):
    folder = devices_folder()
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cli():
    return lambda *args: CliRunner().invoke(main, [str(arg) for arg in args])


@pytest.fixture
def cli_json(cli):
    """Run a command, hold its JSON to the published schema, and return it."""

    def run(command, *args):
        result = cli(command, *args, "--format", "json")
        assert result.exit_code == 0, result.stderr
        data = json.loads(result.stdout)
        jsonschema.validate(data, json.loads((ROOT / "cdmpp/schemas" / f"{command}.json").read_text()))
        return data

    return run


@pytest.fixture
def refusal(cli):
    """Run a command that must fail as bad input, and return its one line."""

    def run(*args):
        result = cli(*args)
        assert (result.exit_code, result.stdout) == (2, ""), result.stderr
        (line,) = (line for line in result.stderr.splitlines() if not line.startswith(STAGES))
        assert line.startswith("Error: ")
        return line

    return run


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty repository, as the current folder."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path
