#!/usr/bin/env bash
# Makes an environment for each stack under .venvs/, and runs the tests and the notebooks in it.
# Usage: bash tests/run.sh [current] [colab-tpu] [colab-gpu]
set -euo pipefail
cd "$(dirname "$0")/.."

# Packages are installed without bytecode, and only what gets imported is then compiled, once.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 DS_BUILD_OPS=0 PIP_DISABLE_PIP_VERSION_CHECK=1
uv=.venvs/uv/bin/uv
logs=.venvs/logs

python_for() {
    if [ "$1" != current ]; then
        for python in python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.13*/bin/python; do
            if "$python" -c "import sys; print(sys.executable)" 2>/dev/null; then return; fi
        done
    fi
    python3 -c "import sys; print(sys.executable)"
}

# uv is quick, and stacks share the files that they have in common.
set_up() {
    local venv=".venvs/$1"
    echo "Installing the $1 stack into $venv"
    [ -x $uv ] || { python3 -m venv .venvs/uv && .venvs/uv/bin/python -m pip install --quiet uv; }
    [ -x "$venv/bin/python" ] || $uv venv --quiet --seed --python "$(python_for "$1")" "$venv"
    $uv pip install --quiet --python "$venv" --upgrade-package torch --upgrade-package torchvision \
        -r "tests/stacks/requirements-$1.txt"
}

run_tests() {
    case "$1" in
    current) "${pytest[@]}" tests ;;
    colab-tpu) "${pytest[@]}" -m "not slow" tests ;;
    *) "${pytest[@]}" -m "not slow" tests/{api,compat,core,precision,session} tests/integration/test_hugging_face.py ;;
    esac
}

run_notebooks() {
    local nbval=("${pytest[@]}" --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg)
    local status=0
    if ! python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch_xla'))"; then
        "${nbval[@]}" notebooks --ignore-glob "notebooks/03_*"
        return
    fi
    # 06 and 09 import Lightning, accelerate or TRL, which beside torch_xla query the cloud's metadata server.
    "${nbval[@]}" notebooks --ignore-glob "notebooks/0[369]_*" || status=1
    PJRT_DEVICE=CPU "${nbval[@]}" notebooks/03_tpu.ipynb || status=1
    return $status
}

# One job, such as `tests current`. Its log is printed in one piece when it ends.
if [ "${1:-}" = --job ]; then
    export PATH="$PWD/.venvs/$3/bin:$PATH"
    pytest=(python -m pytest -q -p no:cacheprovider --durations=10)
    "run_$2" "$3" >"$logs/$3-$2.log" 2>&1 && verdict=passed || verdict=FAILED
    line="===== $2 on $3: $verdict in $SECONDS s"
    echo "$line" >>"$logs/verdicts"
    printf '%s\n%s\n' "$line" "$(cat "$logs/$3-$2.log")"
    [ $verdict = passed ]
    exit
fi

[ $# -gt 0 ] || set -- current colab-tpu colab-gpu
long=() short=()
for stack in "${@/%colab/colab-tpu}"; do
    if [ ! -f "tests/stacks/requirements-$stack.txt" ]; then
        echo "No stack named $stack. Choose from current, colab-tpu and colab-gpu." >&2
        exit 2
    fi
    set_up "$stack"
    long+=("tests $stack")
    [ "$stack" = colab-gpu ] || short+=("notebooks $stack")
done

# Each core takes the next job as it comes free. The long ones go first, so that all end at about the same time.
mkdir -p $logs
: >$logs/verdicts
echo "Testing; the logs are in $logs"
status=0
printf '%s\n' "${long[@]}" ${short[@]+"${short[@]}"} |
    xargs -L 1 -P "$(env -u OMP_NUM_THREADS nproc 2>/dev/null || echo 2)" bash tests/run.sh --job || status=1
cat $logs/verdicts
exit $status
