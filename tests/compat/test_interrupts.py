"""Stop waits for a clean-up, and is never lost."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from amp_nb.compat.interrupts import CleanUpStack, uninterruptible


def press_stop():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_stop_is_raised_once_after_the_outermost_clean_up():
    done = []

    @uninterruptible
    def clean_up():
        uninterruptible(press_stop)()
        done.append("inner")
        press_stop()
        done.append("outer")

    with pytest.raises(KeyboardInterrupt):
        clean_up()
    assert done == ["inner", "outer"]
    assert uninterruptible(len)(done) == 2


def test_a_stack_lets_stop_end_the_block_but_not_the_callbacks():
    done = []
    with pytest.raises(KeyboardInterrupt), CleanUpStack() as stack:
        stack.callback(done.append, "undone")
        stack.callback(press_stop)
        press_stop()
        done.append("went on")
    assert done == ["undone"]


def test_the_handler_of_another_library_gets_the_stop():
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("stop"))
    uninterruptible(lambda: (press_stop(), seen.append("cleaned")))()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert seen == ["cleaned", "stop"]


def test_other_threads_just_run_the_code():
    def work():
        with CleanUpStack():
            return uninterruptible(abs)(-3)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() == 3
