#!/usr/bin/env bash
# Run `cdmpp check` with the action's inputs, publish what it wrote, and end with its exit code.
set -euo pipefail
unset PYTHONHOME PYTHONPATH # These are meant for the job's Python.

folder=$(mktemp -d "$RUNNER_TEMP/cdmpp-check.XXXXXX")
markdown="$folder/report.md" junit="$folder/junit.xml" benchmark="$folder/benchmark.json" errors="$folder/errors"
arguments=("--markdown=$markdown" "--junit=$junit" "--benchmark-json=$benchmark")

# An argument for each line of $2, after the prefix $1.
add() {
    local line
    while read -r line; do
        if [[ $line ]]; then arguments+=("$1$line"); fi
    done <<<"${2//$'\r'/}"
}

flag() {
    case $2 in
    true | True | TRUE) arguments+=("--$1") ;;
    false | False | FALSE | "") ;;
    *)
        echo "Error: The input $1 must be true or false." >&2
        return 2
        ;;
    esac
}

check() {
    flag update "$INPUT_UPDATE" && flag prune "$INPUT_PRUNE" && flag strict "$INPUT_STRICT" || return
    add --device= "$INPUT_DEVICES"
    add --baseline= "$INPUT_BASELINE"
    add --against= "$INPUT_AGAINST"
    add --tolerance= "$INPUT_TOLERANCE"
    add --budget-ms= "$INPUT_BUDGET_MS"
    add --config= "$INPUT_CONFIG"
    add --batch= "$INPUT_BATCH"
    add --dim= "$INPUT_DIMS"
    add --shape= "$INPUT_SHAPES"
    add --dtype= "$INPUT_DTYPE"
    add --weight-dtype= "$INPUT_WEIGHT_DTYPE"
    add --prompt-tokens= "$INPUT_PROMPT_TOKENS"
    add --output-tokens= "$INPUT_OUTPUT_TOKENS"
    add --predictor= "$INPUT_PREDICTOR"
    add --runtime= "$INPUT_RUNTIME"
    add --streams= "$INPUT_STREAMS"
    arguments+=(--)
    add "" "$INPUT_MODELS"
    "$CDMPP" check "${arguments[@]}"
}

publish() {
    if [[ -f $2 ]]; then echo "$1=$2" >>"$GITHUB_OUTPUT"; fi
}

code=0
check 2>"$errors" || code=$?
cat "$errors" >&2

echo "exit-code=$code" >>"$GITHUB_OUTPUT"
publish markdown "$markdown"
publish junit "$junit"
publish benchmark-json "$benchmark"
if [[ -f $markdown ]]; then
    cat "$markdown"
else
    printf '### cdmpp check could not run\n\n'
    tail -n 20 "$errors" | sed 's/^/    /'
fi >>"$GITHUB_STEP_SUMMARY"
exit "$code"
