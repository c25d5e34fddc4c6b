"""The function in which `backward` checks the gradients that it starts from, and makes those that are missing."""

import torch

from amp_nb.compat.features import Feature

PRIVATE_NAMES = {Feature.SHORTCUTS: ("torch.autograd._make_grads",)}
MAKE_SEEDS = (torch.autograd, "_make_grads")
