#!/usr/bin/env bash
# Makes an environment for each stack under .venvs/, and runs the tests and the notebooks in it.
# Usage: bash tests/run.sh [current] [colab]
set -euo pipefail
cd "$(dirname "$0")/.."
stacks=("$@")
[ $# -gt 0 ] || stacks=(current colab)

# Packages are installed without bytecode, and only what gets imported is then compiled, once.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 DS_BUILD_OPS=0 PIP_DISABLE_PIP_VERSION_CHECK=1

python_for() {
    if [ "$1" = colab ]; then
        for python in python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.13*/bin/python; do
            if "$python" -c "" 2>/dev/null; then echo "$python" && return; fi
        done
    fi
    echo python3
}

set_up() {
    local venv=".venvs/$1" extras="test"
    [ "$1" != current ] || extras="dev"
    [ -x "$venv/bin/python" ] || "$(python_for "$1")" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile -r "tests/stacks/$1.txt" -e ".[$extras]"
    if [ "$1" = current ] && [ "$(uname)" = Linux ]; then
        "$venv/bin/python" -m pip install --quiet --no-compile deepspeed
    fi
}

run_tests() {
    local bin="$PWD/.venvs/$1/bin" status=0
    export PATH="$bin:$PATH"
    pytest=("$bin/python" -m pytest -q -p no:cacheprovider --durations=10)
    notebooks=("${pytest[@]}" --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg)
    "${pytest[@]}" tests || status=1
    if ! "$bin/python" -m pip show --quiet torch_xla 2>/dev/null; then
        "${notebooks[@]}" notebooks --ignore notebooks/03_tpu.ipynb || status=1
    else
        # Beside torch_xla, Lightning looks for a TPU by querying the cloud's metadata server.
        "${notebooks[@]}" notebooks --ignore-glob "notebooks/0[36]_*" || status=1
        PJRT_DEVICE=CPU "${notebooks[@]}" notebooks/03_tpu.ipynb || status=1
    fi
    return $status
}

mkdir -p .venvs
jobs=()
for stack in "${stacks[@]}"; do
    [ -f "tests/stacks/$stack.txt" ] || { echo "No stack named $stack. Choose current or colab." && exit 2; }
    echo "Testing on the $stack stack; its log is .venvs/$stack.log"
    (set_up "$stack" 2>&1 | { grep -v "^WARNING: Location" || true; }; run_tests "$stack") >".venvs/$stack.log" 2>&1 &
    jobs+=($!)
done

failed=0
for index in "${!stacks[@]}"; do
    wait "${jobs[$index]}" && verdict=passed || { verdict=FAILED && failed=1; }
    echo "===== ${stacks[$index]}: $verdict"
    cat ".venvs/${stacks[$index]}.log"
done
exit $failed
