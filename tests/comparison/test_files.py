"""Whatever a trial does to files, they are afterwards as they were."""

import csv
import gzip
import io
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch

import amp_nb
from amp_nb.comparison.files import journal
from amp_nb.state import saved_data
from tests.support import codes, mlp, regression, train


def picture(folder):
    def state(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), found.st_mtime_ns, found.st_ino, found.st_mode)

    return {str(path.relative_to(folder)): state(path) for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old/deep").mkdir(parents=True)
    Path("empty").mkdir()
    for name in ("best.pt", "log.txt", "a.npy", "gone", "script.pt", "w.safetensors", "old/deep/1", "moved"):
        Path(name).write_text(f"the user's {name}\n")
    Path("latest").symlink_to("best.pt")
    return tmp_path


def do_everything():
    assert not Path("new").exists() and Path("gone").exists()  # each trial starts from the same files
    value = torch.rand(3)
    torch.save(value, "latest")
    assert torch.equal(torch.load("best.pt", mmap=True), value)
    np.save("a.npy", value.numpy())
    assert np.load("a.npy").tolist() == value.tolist()
    with open("log.txt", "a") as log:
        log.write("more\n")
    assert Path("log.txt").read_text() == "the user's log.txt\nmore\n"
    with pytest.raises(FileExistsError):
        Path("moved").touch(exist_ok=False)
    remove("gone")
    os.makedirs("new/deeper")
    shutil.move("moved", "new/deeper")
    assert Path("new/deeper/moved").read_text() == "the user's moved\n"
    shutil.copytree("old", "new/copy")
    os.utime("new/copy/deep/1", (0, 0))  # as unpacking an archive does
    Path("old/deep/1").write_text("changed")
    shutil.rmtree("old")
    Path("new").rename("old")
    Path("empty").rmdir()
    Path("latest").unlink()
    with tempfile.NamedTemporaryFile("w", delete=False) as draft:
        draft.write("draft")
    shutil.move(draft.name, "script.pt")
    threading.Thread(target=lambda: (time.sleep(0.05), torch.save(value, "late.pt"))).start()
    assert not Path("gone").exists() and sorted(os.listdir("old")) == ["copy", "deeper"]


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_files_are_put_back(folder, ending):
    model, before = mlp(), picture(folder)

    def work():
        do_everything()
        if ending:
            raise ending
        train(model, *regression(), 9)

    if ending:
        with pytest.raises(ending):
            amp_nb.compare(work, "bf16", steps=3)
    else:
        result = amp_nb.compare(work, "bf16", steps=3)
        assert [run.error for run in result.runs] == [None, None]
        assert codes(result) & {"files-put-back", "not-undone"} == {"files-put-back"}
    assert picture(folder) == before
    assert not list(Path(tempfile.gettempdir()).glob(".amp_nb-originals-*/*best.pt"))


def test_safetensors_and_save_pretrained(folder):
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import load_file, save_file

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = transformers.BertModel(config)
    model.save_pretrained("saved")
    before = picture(folder)

    def work():
        model.pooler.dense.bias.data += 1
        save_file({"one": torch.ones(1)}, "w.safetensors")
        assert load_file("w.safetensors")["one"] == 1
        for name in ("saved", "fresh"):
            model.save_pretrained(name)
        assert transformers.BertModel.from_pretrained("saved").pooler.dense.bias[0] == 1

    assert amp_nb.compare(work, "fp32").runs[0].error is None
    assert picture(folder) == before


def test_a_parquet_file(folder):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    before = picture(folder)
    result = amp_nb.compare(lambda: pandas.DataFrame({"a": [1]}).to_parquet("log.txt"), "fp32")
    assert (result.runs[0].error, picture(folder)) == (None, before)


def test_log_files(folder):
    logger = logging.getLogger("a trial")
    logger.addHandler(log := logging.FileHandler("log.txt"))

    def work():
        logger.addHandler(logging.FileHandler("trial.log"))
        logger.warning("from a trial")

    amp_nb.compare(work, "bf16")
    logger.warning("afterwards")
    assert Path("log.txt").read_text() == "the user's log.txt\nafterwards\n"
    assert logger.handlers == [log] and not Path("trial.log").exists()
    logger.removeHandler(log)
    log.close()


@pytest.mark.parametrize(
    ("opened", "named"),
    [
        ("open('log.txt', 'a')", "the open file log.txt"),
        ("csv.DictWriter(open('log.txt', 'a'), [])", "the open file log.txt"),
        ("{'log': gzip.open('log.gz', 'wt')}", "the open file log.gz"),
        ("zipfile.ZipFile('a.zip', 'w')", "the open file a.zip"),
        ("sqlite3.connect('a.db').cursor()", "a sqlite3 Cursor"),
        ("np.memmap('a.dat', 'f', 'w+', shape=999)[1:]", "a writable memmap too large to copy"),
    ],
)
@pytest.mark.parametrize("verb", [amp_nb.compare, amp_nb.tune])
def test_what_cannot_be_put_back_is_refused_by_name(folder, monkeypatch, verb, opened, named):
    monkeypatch.setattr(saved_data, "MAX_BYTES_EACH", 100)
    results = eval(opened, {"csv": csv, "gzip": gzip, "zipfile": zipfile, "sqlite3": sqlite3, "np": np})
    with pytest.raises(amp_nb.AmpError, match=rf"uses (results|the function's state) \({named}\).*--force"):
        verb(lambda: sys.exit(results))


def test_what_is_only_read_or_is_small_is_put_back(folder):
    small, text = np.memmap("small.dat", "f", "w+", shape=2), io.StringIO("kept")
    with open("log.txt") as reader, open(os.devnull, "w") as nowhere:

        def work():
            small[0] += 1
            text.write(line := reader.read())
            print(line, file=nowhere)
            assert line and small[0] == 1

        assert [run.error for run in amp_nb.compare(work, "bf16").runs] == [None, None]
        assert (reader.tell(), text.getvalue(), np.fromfile("small.dat", "f").tolist()) == (0, "kept", [0, 0])


def test_a_shell_command_needs_force_and_then_costs_no_file(folder, capsys):
    os.utime("moved", (0, 0))

    def work():
        print("the trial begins", file=sys.stderr)
        os.mkdir("new")
        os.system("mv moved new")

    with pytest.raises(amp_nb.AmpError, match="uses a shell command"):
        amp_nb.compare(work, "fp32")
    amp_nb.compare(work, "fp32", quiet=True, force=True)
    said = capsys.readouterr().err
    assert said.index("shell command") < said.index("the trial begins")
    assert Path("new/moved").read_text() == "the user's moved\n"


def test_a_download_cache_keeps_what_a_trial_put_there(folder, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(folder / "caches" / "hf"))
    amp_nb.compare(lambda: (os.makedirs("caches/hf"), Path("caches/hf/model").touch()), "fp32")
    assert Path("caches/hf/model").exists()


def test_files_come_back_when_the_kernel_is_killed(folder):
    before = picture(folder)
    dies = (
        "import os, runpy, sys\n"
        "journal = runpy.run_path(sys.argv[1])['Journal']()\n"
        "for name in ('best.pt', 'new.pt'):\n"
        "    journal.set_aside(os.path.realpath(name), False)\n"
        "    open(name, 'w').write('from a trial')\n"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-I", "-c", dies, journal.__file__]).returncode == 9
    deadline = time.monotonic() + 60
    while Path("best.pt").read_text() == "from a trial" and time.monotonic() < deadline:
        time.sleep(0.05)
    assert picture(folder) == before


def test_a_notebooks_own_open_and_stop(kernel):
    (kernel.folder / "notes.txt").write_text("mine")
    cell = "open('notes.txt', 'w').write('x')\nprint('written', flush=True)\nimport time; time.sleep(60)"
    reply = kernel.run(f"%%amp compare\n{cell}", interrupt_on="written")
    assert (reply.error, (kernel.folder / "notes.txt").read_text()) == ("KeyboardInterrupt", "mine")
    assert "notes.txt was undone" in reply.text


def test_force_on_the_magics_line(kernel):
    kernel.ok("log = open('forced.txt', 'w')")
    reply = kernel.run("%%amp compare bf16\nlog.write('x')")
    assert "log (the open file forced.txt)" in reply.stderr and not reply.frames
    assert kernel.get("log.tell()") == 0
    kernel.ok("%%amp compare bf16 --force\nlog.write('x')")
    assert kernel.get("log.tell(), log.close()") == (2, None)
