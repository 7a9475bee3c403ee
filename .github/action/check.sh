#!/usr/bin/env bash
# Run `cdmpp check` with the action's inputs, publish what it wrote, and end with its exit code.
set -euo pipefail
unset PYTHONHOME PYTHONPATH # These are meant for the job's Python.

folder=$(mktemp -d "$RUNNER_TEMP/cdmpp-check.XXXXXX")
markdown="$folder/report.md" junit="$folder/junit.xml" benchmark="$folder/benchmark.json" errors="$folder/errors"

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

commit_of() {
    git rev-parse --quiet --verify --end-of-options "$1^{commit}"
}

# A checkout has only the one commit, and none of its Git LFS objects. This prints the commit that it has fetched.
fetch() {
    local revision depth=()
    if ! revision=$(commit_of "$1"); then
        if [[ $(git rev-parse --is-shallow-repository) == true ]]; then depth=(--depth=1); fi
        git fetch --quiet --no-tags "${depth[@]}" -- origin "${1#origin/}" && revision=$(commit_of FETCH_HEAD) || return
    fi
    if git grep --quiet filter=lfs "$revision" -- ':(top,glob)**/.gitattributes'; then
        git lfs fetch origin "$revision" >&2 || true # cdmpp names the object that is missing.
    fi
    echo "$revision"
}

check() {
    local against=$1 commit
    arguments=("--markdown=$markdown" "--junit=$junit" "--benchmark-json=$benchmark")
    if [[ $against == git:?* ]] && commit=$(fetch "${against#git:}"); then against="git:$commit"; fi
    flag update "$INPUT_UPDATE" && flag prune "$INPUT_PRUNE" && flag strict "$INPUT_STRICT" || return
    flag accept-changes "$INPUT_ACCEPT_CHANGES" || return
    add --device= "$INPUT_DEVICES"
    add --baseline= "$INPUT_BASELINE"
    add --against= "$against"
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
check "$INPUT_AGAINST" 2>"$errors" || code=$?
# Only cdmpp knows whether the project's config names a baseline or budgets. It says so before it estimates anything.
if [[ $code == 2 && $BASE_SHA ]] && grep --quiet "There is nothing to compare with" "$errors"; then
    code=0
    check "git:$BASE_SHA" 2>"$errors" || code=$?
fi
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
