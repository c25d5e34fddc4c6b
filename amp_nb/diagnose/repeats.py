"""Keeps each call of a model ready to be made again, and proves that this would be exact or says why not.

A model's first call shows what its calls change, and only that is saved before the later ones. After a failure, a
replay shows whether the failed call can have changed anything else.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from amp_nb.compat.autograd import may_be_recomputed
from amp_nb.compat.distributed import has_group
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context
from amp_nb.diagnose.replay import Call, Replay
from amp_nb.precision.rule.branches import has_users_hook
from amp_nb.state.reachable import CannotRepeat
from amp_nb.state.start import Copies, Effects, Start

STEPS_KEPT = 3  # the news of an overflow may come this late


class Repeats:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._keeps_buffers = run.dtype is torch.float16
        # For each model, its buffers as they were when each of the latest steps began.
        self._buffers: weakref.WeakKeyDictionary[nn.Module, deque[tuple[int, Copies]]]
        self._buffers = weakref.WeakKeyDictionary()
        self._restorations = 0

    def _effects_of(self, module: nn.Module) -> Effects | str | None:
        """Or else why its calls cannot be saved."""
        return self._run.models.learnt(module).get(Effects)

    def learn_from(self, replay: Replay) -> None:
        effects = replay.start.effects(replay.changes, replay.draws)
        hooked = tuple(weakref.ref(each) for each in replay.model.modules() if has_users_hook(each))
        learnt = replace(effects, attributes_of=effects.attributes_of + hooked)  # the replay called no hook
        self._run.models.learnt(replay.call.module).setdefault(Effects, learnt)

    def before(self, call: Call) -> Start | str:
        """The state in which this call begins, or why that cannot be saved."""
        run, effects = self._run, self._effects_of(call.module)
        if isinstance(effects, str):
            return effects
        try:
            run.own_work = True
            start = Start(run.backend, call.module, call.arguments, effects)
        except CannotRepeat as obstacle:
            if effects is None:
                run.models.learnt(call.module)[Effects] = str(obstacle)
            return str(obstacle)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return "memory ran out"
        finally:
            run.own_work = False
        start.let_go_of_caches()
        if self._keeps_buffers and start.copies and call.module.training:
            kept = self._buffers.setdefault(call.module, deque(maxlen=STEPS_KEPT))
            if not kept or kept[-1][0] != run.steps or not run.backend.asynchronous:
                kept.append((run.steps, start.copies))
        return start

    def after(self, call: Call, start: Start | str) -> None:
        if isinstance(start, Start) and start.is_complete:
            with self._run.working():
                effects = start.effects(start.changes(), start.draws())
            self._run.models.learnt(call.module)[Effects] = effects

    @contextmanager
    def rewound(self, call: Call, start: Start | str, keeps_graphs: bool = True) -> Iterator["Rewound"]:
        """Inside, the model is as the failed call found it. It stays so only if `keep` is called."""
        present = Start(self._run.backend, call.module, call.arguments)
        if not keeps_graphs:  # such as a loss that the failed pass has stored on a block
            present.let_go_of_graphs()
        rewound = Rewound(self._run, call, start)
        try:
            rewound.go_back()
            yield rewound
        finally:
            if not rewound.is_kept:
                present.restore()

    def undo_spoiled_buffers(self) -> None:
        """Skipping a step protects only the weights. Training would look fine, and evaluation give NaN."""
        for kept in list(self._buffers.values()):
            with self._run.working():
                copies = next((each for _, each in reversed(kept) if each.have_been_spoiled()), None)
                if copies is None:
                    continue
                copies.restore()
            kept.clear()
            self._restorations += 1
            times = "once" if self._restorations == 1 else f"{self._restorations:,} times"
            self._run.findings.note(
                "statistics-restored",
                f"A forward pass left buffers such as BatchNorm's statistics non-finite {times}, and they were "
                "put back as they were before that step. Run %amp why to see the cause.",
            )


class Rewound:
    def __init__(self, run: Context, call: Call, start: Start | str) -> None:
        self._run, self._call = run, call
        self._start = start if isinstance(start, Start) else None
        self.obstacle = start if isinstance(start, str) else ""  # why a repeat would not be exact
        self.is_kept = False

    def go_back(self) -> None:
        if self._start is None:
            return
        try:
            self._start.refuse_changed_inputs()
            self._start.restore()
        except CannotRepeat as obstacle:
            self.obstacle = str(obstacle)

    def keep(self, replay: Replay) -> bool:
        """Whether the call may be made again, going by what the replay's latest pass has changed."""
        self.obstacle = self.obstacle or self._against(replay)
        self.is_kept = not self.obstacle
        return self.is_kept

    def _against(self, replay: Replay) -> str:
        start = self._start
        if has_group() and torch.distributed.get_world_size() > 1:
            return "the other processes would not repeat it"
        if may_be_recomputed():
            return "it runs inside a checkpoint"
        hooked = [vars(each) for each in replay.model.modules() if has_users_hook(each)]
        is_covered = start is not None and start.covers([*replay.changes, *hooked], replay.draws)
        return "" if is_covered else "it changes state that was not saved, such as a weight or a large buffer"
