"""A copy of a call's arguments shares nothing that the call may update."""

from collections import UserDict

import pytest
import torch

from amp_nb.state.containers import containers_and_caches, copy_of, short_containers, tensors_in


class Cache:
    def __init__(self, **tensors):
        self.layers = [tensors]

    def update(self):
        raise AssertionError("copying must not call it")


def doubled(leaf):
    return leaf * 2 if isinstance(leaf, torch.Tensor) else leaf


@pytest.mark.parametrize(("kind", "inside"), [(UserDict, lambda x: x), (Cache, lambda x: x.layers[0])])
def test_a_cache_or_a_batch_is_copied_whole(kind, inside):
    original = kind(data=torch.ones(1))  # a UserDict also has an attribute of that name
    first, second = copy_of([original, original], doubled, containers_and_caches)
    assert first is second
    assert (inside(first)["data"].item(), inside(original)["data"].item()) == (2, 1)
    inside(first)["more"] = 0
    assert list(inside(original)) == ["data"]


def test_short_containers_leave_objects_and_long_lists_closed():
    cache, long = Cache(data=torch.ones(1)), [torch.ones(1)] * 300
    copied = copy_of({"cache": cache, "long": long, "short": long[:2]}, doubled, short_containers)
    assert copied["cache"] is cache and copied["long"] is long
    assert [each.item() for each in tensors_in(copied["short"])] == [2, 2]
