"""Fails clearly when a torch release moves a private name that amp_nb relies on."""

import importlib
import pkgutil

import pytest

from amp_nb import compat as internals

MODULES = [
    importlib.import_module(f"amp_nb.compat.{each.name}") for each in pkgutil.iter_modules(internals.__path__)
]


@pytest.mark.parametrize(
    "name", [name for module in MODULES for name in getattr(module, "PRIVATE_NAMES", ())]
)
def test_private_name_is_still_there(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        pytest.fail(f"This torch has no {name} ({error}). Update its module in amp_nb/internals.")
