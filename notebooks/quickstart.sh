#!/usr/bin/env bash
# Makes an environment under .venvs/, runs the quick start in it, and prints what each cell shows.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="$PWD/.venvs/quickstart"
uv=.venvs/uv/bin/uv
echo "Installing into $venv; torch is a large download." >&2
[ -x $uv ] || { python3 -m venv .venvs/uv && .venvs/uv/bin/python -m pip install -q --disable-pip-version-check uv; }
[ -x "$venv/bin/python" ] || $uv venv --quiet --python "$(python3 -c 'import sys; print(sys.executable)')" "$venv"
$uv pip install --quiet --python "$venv" --upgrade-package torch --upgrade-package torchvision -e ".[notebooks]"
unset PYTHONDONTWRITEBYTECODE
PATH="$venv/bin:$PATH" "$venv/bin/python" - <<'PYTHON'
import nbclient
import nbformat

notebook = nbformat.read("notebooks/01_quickstart.ipynb", as_version=4)
nbclient.execute(notebook)
for cell in notebook.cells:
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if "image/png" not in data:
            print((output.get("text") or data.get("text/plain", "")).rstrip(), end="\n\n")
PYTHON
