"""The errors that users see."""

from collections.abc import Iterable
from difflib import get_close_matches


class AmpError(ValueError):
    """A request that cannot be honoured. The message names the cause and the cure."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, with a leading space; empty when none is near."""
    choices = list(choices)
    swapped = [choice for choice in choices if sorted(choice) == sorted(word)]
    nearest = get_close_matches(word, swapped or choices, n=1, cutoff=0 if swapped else 0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
