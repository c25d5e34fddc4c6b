"""Stand-ins go on and come off cleanly, and the registry knows them all."""

import itertools
import subprocess
import sys
from contextlib import ExitStack, nullcontext

import pytest

from amp_nb.compat.patches import Patch, UndoStack, kept_in_place
from tests.support import ROOT, torch_state


class Target:
    def word(self):
        return ""


def adding(letter):
    patch = Patch(Target, "word")
    patch.stand_in(lambda self: patch.original(self) + (letter if patch.owner else ""))
    return patch


@pytest.mark.parametrize("keeping", [nullcontext, kept_in_place])
@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_on_one_attribute_leave_in_any_order(order, keeping):
    original, before = Target.word, torch_state()
    patches, stacks = {letter: adding(letter) for letter in "abc"}, {letter: UndoStack() for letter in "abc"}
    with keeping():
        for _ in range(2):
            for letter, patch in patches.items():
                patch.install(stacks[letter], True)
            assert torch_state()["patches"] == ["Target.word"]
            for index, letter in enumerate(order):
                assert Target().word() == "".join(sorted(order[index:]))
                stacks[letter].close()
    assert (Target.word, torch_state()) == (original, before)


@pytest.mark.parametrize("kind", [ExitStack, UndoStack])
def test_every_callback_runs_when_one_raises(kind):
    done, stack = [], kind()
    stack.callback(done.append, "first")
    stack.callback(int, "no number")
    stack.callback(done.append, "last")
    with pytest.raises(ValueError, match="no number"):
        stack.close()
    assert done == ["last", "first"]


def test_the_architecture_page_lists_what_the_code_declares():
    command = [sys.executable, "-m", "tests.compat.inventory", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
