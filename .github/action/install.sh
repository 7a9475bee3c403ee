#!/usr/bin/env bash
# Install cdmpp from the action's folder into an environment of its own. Later steps of the job reuse it.
set -euo pipefail
unset PYTHONHOME PYTHONPATH PIP_PREFIX PIP_TARGET PIP_USER # These are meant for the job's Python.

packages=("$GITHUB_ACTION_PATH")
if [[ $INPUT_REQUIREMENTS || $INPUT_MODELS == *.py:* || $INPUT_MODELS == *hf:* ]]; then packages[0]+="[torch]"; fi
if [[ $INPUT_REQUIREMENTS ]]; then packages+=("--requirement=$(realpath -- "$INPUT_REQUIREMENTS")"); fi

key=$(printf '%s\n' "${packages[@]}" "$PYTHON" | cksum)
venv="$RUNNER_TEMP/cdmpp-venv-${key%% *}"
if [[ ! -x $venv/bin/cdmpp ]]; then
    "$PYTHON" -I -m venv "$venv"
    "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check "${packages[@]}"
fi
echo "cdmpp=$venv/bin/cdmpp" >>"$GITHUB_OUTPUT"
