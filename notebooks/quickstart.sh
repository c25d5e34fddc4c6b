#!/usr/bin/env bash
# Makes an environment under .venvs/, runs the quick start in it, and prints what each cell shows.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="$PWD/.venvs/quickstart"
[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
echo "Installing into $venv; torch is a large download." >&2
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -e ".[notebooks]" 2>&1 |
    { grep -v "^WARNING: Location" || true; }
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
