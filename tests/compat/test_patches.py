"""Stand-ins go on and come off cleanly, and the registry knows them all."""

import itertools
import subprocess
import sys
from contextlib import ExitStack, nullcontext

import pytest

from amp_nb.compat.patches import Patch, Patching, before, instead_of, kept_in_place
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
    original, at_first = Target.word, torch_state()
    patches, stacks = {letter: adding(letter) for letter in "abc"}, {letter: ExitStack() for letter in "abc"}
    with keeping():
        for _ in range(2):
            for letter, patch in patches.items():
                patch.install(stacks[letter], True)
            assert torch_state()["patches"] == ["Target.word"]
            for index, letter in enumerate(order):
                assert Target().word() == "".join(sorted(order[index:]))
                stacks[letter].close()
    assert (Target.word, torch_state()) == (original, at_first)


def test_marked_methods_stand_in_only_while_their_object_is_installed():
    class Loud(Patching):
        calls = 0

        @before(Target, "word")
        def count(self, target):
            self.calls += 1

        @instead_of(Target, "word")
        def shout(self, word, target):
            return word(target) + "!"

    original, loud = Target.word, Loud()
    with ExitStack() as stack:
        loud.install_patches(stack)
        held = Target().word  # as torch.compile holds a bound method
        assert (held(), loud.calls) == ("!", 1)
    assert (held(), loud.calls, Target.word) == ("", 1, original)


def test_the_architecture_page_lists_what_the_code_declares():
    command = [sys.executable, "-m", "tests.compat.inventory", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
