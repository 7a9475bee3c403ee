import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cdmpp


def in_terminal(*args, **env):
    leader, follower = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    subprocess.run(
        [sys.executable, "-m", "cdmpp", *args], stdout=follower, env=plain | {"TERM": "xterm"} | env, check=True
    )
    output = os.read(leader, 2**16)
    os.close(leader), os.close(follower)
    return output


def test_no_color_leaves_no_escape_code():
    coloured, bare = in_terminal("devices", "t4"), in_terminal("devices", "t4", NO_COLOR="1")
    assert b"\x1b[" in coloured and b"\x1b" not in bare
    assert re.sub(rb"\x1b\[[0-9;]*m", b"", coloured).split() == bare.split()


def test_version(cli):
    assert cli("--version").stdout == f"cdmpp, version {cdmpp.__version__}\n"


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("cdmpp ra", ["rank"]),
        ("cdmpp estimate m.onnx --device H1", ["h100", "h100-nvl", "h100-pcie", "h100-sxm"]),
        ("cdmpp rank m.onnx --device t4,l4", ["t4,l4", "t4,l40", "t4,l40s"]),
        ("cdmpp rank m.onnx --dtype b", ["bf16"]),
        ("cdmpp check --tol", ["--tolerance"]),
    ],
)
def test_bash_completes(line, offered):
    script = f'eval "$(cdmpp completion bash)"; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; _cdmpp_completion cdmpp; echo "${{COMPREPLY[@]}}"'
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True).stdout.split() == offered
