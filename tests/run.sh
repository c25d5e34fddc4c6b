#!/usr/bin/env bash
# Makes an environment for each stack under .venvs/, and runs the tests and the notebooks in it, on every core.
#
#   bash tests/run.sh quick       the engine's shorter tests, on the current stack
#   bash tests/run.sh             the current stack
#   bash tests/run.sh all         every stack
#   bash tests/run.sh STACK...    some of current, colab-gpu and colab-tpu
set -euo pipefail
cd "$(dirname "$0")/.."

# Packages are installed without bytecode, and only what gets imported is then compiled, once.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 DS_BUILD_OPS=0 PIP_DISABLE_PIP_VERSION_CHECK=1
uv=.venvs/uv/bin/uv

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

# A file stays on one worker, so that its tests share their kernels and processes.
pytest=(-m pytest -q -p no:cacheprovider --durations=10 -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder)
nbval=(--nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg)
on_stand_in=(python tests/support/t4/launch.py)

# Runs a command, and goes on if it fails.
stage() {
    local name=$1 start=$SECONDS verdict=passed
    shift
    echo "===== $name"
    "$@" || { verdict=FAILED status=1; }
    verdicts+=("$name: $verdict in $((SECONDS - start)) s")
}

test_quick() {
    stage "quick" python "${pytest[@]}" -m "not slow" tests \
        --ignore=tests/{comparison,distributed,integration,notebook,speed} \
        --ignore=tests/{test_main,diagnose/test_out_of_memory,session/test_undoing}.py
}

test_current() {
    stage "current" python "${pytest[@]}" "${nbval[@]}" tests notebooks --ignore-glob "notebooks/03_*"
}

test_colab_gpu() {
    stage "colab-gpu, on the stand-in T4" "${on_stand_in[@]}" "${pytest[@]}" -m gpu -rsx tests
    stage "colab-gpu, on the stand-in T4, lagging" \
        env STANDIN_LAG=1000 "${on_stand_in[@]}" "${pytest[@]}" -m "gpu and not slow" tests
    # The other stacks have an older and a newer torch. This one adds Colab's libraries, and CUDA's way of stepping.
    stage "colab-gpu, on the CPU" python "${pytest[@]}" "${nbval[@]}" --foreach -m "not gpu and not slow" \
        tests/{api,compat,core,export,precision,speed} tests/integration/test_{frameworks,hugging_face}.py \
        notebooks/0[129]_*.ipynb
}

test_colab_tpu() {
    stage "colab-tpu" python "${pytest[@]}" -m "not slow" tests
    # Never 06 or 09: beside torch_xla, Lightning, accelerate and TRL query the cloud's metadata server.
    stage "colab-tpu, notebooks" env PJRT_DEVICE=CPU python "${pytest[@]}" "${nbval[@]}" notebooks/03_tpu.ipynb
}

[ $# -gt 0 ] || set -- current
[ "$*" != all ] || set -- current colab-gpu colab-tpu
for tier; do
    if ! declare -F "test_${tier/-/_}" >/dev/null; then
        echo "No tier named $tier. Choose quick or all, or some of current, colab-gpu and colab-tpu." >&2
        exit 2
    fi
done

status=0 verdicts=()
for tier; do
    stack=${tier/quick/current}
    set_up "$stack"
    PATH="$PWD/.venvs/$stack/bin:$PATH" "test_${tier/-/_}"
done
printf '%s\n' "${verdicts[@]}"
exit $status
