"""Refuses trials of a cell that can write something which cannot be put back."""

from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Findings
from amp_nb.state.snapshot import Snapshot

# Code that has all the words of one group writes out of sight of Python's audit events.
_UNGUARDED = {
    "a shell command": ("get_ipython system", "get_ipython getoutput", "os system", "os popen"),
    "another program": ("subprocess", "Popen", "check_call", "check_output"),
    "h5py": ("h5py", "to_hdf"),
    "a database": ("sqlite3", "lmdb", "duckdb", "shelve", "to_sql"),
    "pyarrow": ("write_table", "write_feather"),
    "an online service": ("wandb", "mlflow", "push_to_hub"),
}


def refuse_lasting_writes(snapshot: Snapshot, findings: Findings, force: bool) -> None:
    """With `force`, it only warns."""
    found = [f"{name} ({what})" for name, what in snapshot.written_outside().items()]
    for way, groups in _UNGUARDED.items():
        if any(words.issuperset(group.split()) for group in groups for words in snapshot.words):
            found.append(way)
    if not found:
        return
    problem = (
        f"The cell uses {', '.join(found[:5])}. Every trial would write there again, which cannot be undone."
    )
    if not force:
        raise AmpError(
            f"{problem} Take that out of the cell, or add --force (force=True) to run the trials anyway."
        )
    findings.warn("not-undone", problem.replace("would write", "may write"), "writers")
