"""DeepSpeed's ZeRO, stage 1: each rank keeps the optimizer's state for its part of the weights only.

The cell's `optimizer.step()` hands its gradients to a DeepSpeed engine, and then finds none left to apply.
Later stages take gradients away during the backward pass, where a plain loop could not clip or unscale them.
"""

import copy
import logging
import warnings
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, walk
from amp_nb.compat.distributed import zero_fragment
from amp_nb.core.context import Context
from amp_nb.distributed.ddp import Ddp, Holder
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.state.optimizer_state import weights_of

# ZeRO joins all weights into one vector and cuts that, so an update must treat each element by itself.
ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adamax, optim.Adadelta, optim.RAdam)


def config_for(plan: Plan, ranks: int) -> dict[str, Any]:
    """Autocast and the loss scale stay with amp_nb, so that a precision means the same in each strategy."""
    return {
        "train_batch_size": ranks,  # DeepSpeed insists on one, and uses it only in its own statistics
        "zero_optimization": {"stage": 1, "contiguous_gradients": False, "overlap_comm": False},
        "zero_allow_untested_optimizer": True,
        "communication_data_type": "bf16" if plan.precision == "bf16" else "fp32",
        "gradient_clipping": 0.0,
    }


class Engine:
    """Steps in place of one of the cell's optimizers."""

    def __init__(self, optimizer: Optimizer, plan: Plan) -> None:
        import deepspeed

        if type(optimizer) not in ELEMENTWISE:
            valid = ", ".join(kind.__name__ for kind in ELEMENTWISE)
            raise AmpError(
                f"ZeRO cannot partition {type(optimizer).__name__}. Use {valid}, or --strategy ddp."
            )
        self._outer = optimizer
        self.weights = [weight for weight in weights_of(optimizer) if weight.requires_grad]
        self._groups = [
            (group, members)
            for group in optimizer.param_groups
            if (members := [weight for weight in group["params"] if weight.requires_grad])
        ]
        self._inner = copy.copy(optimizer)
        self._inner.state = defaultdict(dict)
        self._inner.param_groups = [{**group, "params": list(members)} for group, members in self._groups]
        gradients = [weight.grad for weight in self.weights]
        self._attributes = [dict(vars(weight)) for weight in self.weights]
        self._engine, *_ = deepspeed.initialize(
            model=Holder(self.weights), optimizer=self._inner, config=config_for(plan, dist.get_world_size())
        )
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient
        self._take_state()
        self.is_open = True
        self._hooks = [
            optimizer.register_state_dict_pre_hook(lambda _: self._give_state_back()),
            # Loading replaces the groups and the state, so the next step starts a new engine.
            optimizer.register_load_state_dict_pre_hook(lambda *_: self._detach()),
        ]

    def _partitions(self) -> list[tuple[Tensor, list[Tensor]]]:
        pairs = zip(self._inner.param_groups, self._groups, strict=True)
        return [(inner["params"][0], members) for inner, (_, members) in pairs]

    def _take_state(self) -> None:
        for partition, members in self._partitions():
            state = self._inner.state[partition]
            for weight in members:
                for name, value in self._outer.state.pop(weight, {}).items():
                    if name == "step" or not isinstance(value, Tensor):
                        state[name] = value
                        continue
                    flat = state.setdefault(name, torch.zeros_like(partition))
                    if fragment := zero_fragment(weight):
                        flat[fragment[1]] = value.reshape(-1)[fragment[0]]

    def _take_weights(self) -> None:
        """ZeRO steps its own copy, and the cell may have loaded or clipped the weights since the last step."""
        for partition, members in self._partitions():
            for weight in members:
                if fragment := zero_fragment(weight):
                    partition.data[fragment[1]] = weight.data.reshape(-1)[fragment[0]]

    def _give_state_back(self) -> None:
        for partition, members in self._partitions() if self.is_open else ():
            for weight in members:
                for name, value in self._inner.state[partition].items():
                    if name == "step" or not isinstance(value, Tensor):
                        self._outer.state[weight][name] = copy.deepcopy(value)
                        continue
                    whole = value.new_zeros(weight.numel())
                    if fragment := zero_fragment(weight):
                        whole[fragment[0]] = value[fragment[1]]
                    dist.all_reduce(whole)
                    self._outer.state[weight][name] = whole.view(weight.shape)

    def step(self) -> None:
        for inner, (group, _) in zip(self._inner.param_groups, self._groups, strict=True):
            inner.update({name: value for name, value in group.items() if name != "params"})
        for weight in self.weights:
            self._outer.state.pop(weight, None)  # a copy made for state_dict()
            if weight.grad is None:  # another rank may have used it
                weight.grad = torch.zeros_like(weight)
        self._take_weights()
        self._engine.allreduce_gradients()
        self._engine.step()
        for weight in self.weights:
            weight.grad = None

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._give_state_back()
        self._detach()

    def _detach(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        for weight, attributes in zip(self.weights, self._attributes, strict=True):
            weight.data = weight.data.clone()  # it was a view of one long vector
            vars(weight).clear()
            vars(weight).update(attributes)


class Zero(Ddp):
    def __init__(self, run: Context, reads_gradients: bool) -> None:
        super().__init__(run)
        import deepspeed

        # Otherwise it compiles a C++ extension at each start.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
        self._reads_gradients = reads_gradients
        self._engines: dict[Optimizer, Engine] = {}
        run.events.weights_changing.listen(self._update)

    def _backward(self, call: BackwardCall) -> None:
        if self._reads_gradients or not self._engines or not call.accumulate_grad:
            super()._backward(call)  # clipping needs the average before the step
            return
        self._reducers.clear()
        weights = self.replicated_weights(call, walk(call.roots()))
        taken = {id(weight) for engine in self._engines.values() for weight in engine.weights}
        self._afterwards = [weight for weight in weights if id(weight) not in taken]
        if weights:
            self.run.events.averaged_by_hand(weights)

    def _update(self, optimizer: Optimizer) -> None:
        with self.run.working():
            training = [id(weight) for weight in weights_of(optimizer) if weight.requires_grad]
            engine = self._engines.get(optimizer)
            # Some may have been frozen or thawed since.
            if engine is not None and not (engine.is_open and list(map(id, engine.weights)) == training):
                self._engines.pop(optimizer).close()
            if optimizer not in self._engines:
                self._engines[optimizer] = Engine(optimizer, self.run.plan)
            self._engines[optimizer].step()

    def finish(self) -> None:
        for engine in self._engines.values():
            engine.close()
