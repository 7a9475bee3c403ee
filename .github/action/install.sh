#!/usr/bin/env bash
# Install cdmpp from the action's folder into an environment of its own. Later steps of the job reuse it.
set -euo pipefail
unset PYTHONHOME PYTHONPATH PIP_PREFIX PIP_TARGET PIP_USER # These are meant for the job's Python.

key=$(printf '%s\n' "$GITHUB_ACTION_PATH" "$PYTHON" | cksum)
venv="$RUNNER_TEMP/cdmpp-venv-${key%% *}"
if [[ ! -x $venv/bin/cdmpp ]]; then
    "$PYTHON" -I -m venv "$venv"
    "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"
fi
echo "cdmpp=$venv/bin/cdmpp" >>"$GITHUB_OUTPUT"
