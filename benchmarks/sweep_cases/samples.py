"""torch's own op and module samples."""

import copy
from functools import partial
from itertools import islice

import torch
from torch.utils._pytree import tree_map

from . import Case, fresh, mixtures

# Not what a cell calls: private ops, and ops that return uninitialised memory or compile CUDA source.
SKIPPED = ("_", "torch.ops.", "empty", "new_empty", "jiterator", "resize")


def spread(samples, count):
    samples = list(islice(samples, 60))
    return samples[:: max(1, len(samples) // count)][:count]


def ops(device, count):
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if not op.name.startswith(SKIPPED) and op.supports_dtype(torch.float32, device):
            yield op.full_name, partial(_op_cases, op, device, count)


def _op_cases(op, device, count):
    samples = op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd)
    for number, sample in enumerate(spread(samples, count)):
        inputs = (sample.input, sample.args, sample.kwargs)
        for lowered in mixtures(inputs):
            label = f"sample {number}, 16-bit inputs {lowered}"
            yield Case(f"call: {label}", partial(_call, op.op, inputs, lowered))
            if op.inplace_variant:
                yield Case(f"in place: {label}", partial(_call, op.inplace_variant, inputs, lowered))


def _call(function, inputs, lowered, dtype):
    first, args, kwargs = fresh(inputs, lowered, dtype)
    return function(first, *args, **kwargs)


def outs(device, count):
    """The same ops, writing through out= into an fp32 buffer."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.supports_out and not op.name.startswith(SKIPPED) and op.supports_dtype(torch.float32, device):
            yield op.full_name, partial(_out_cases, op, device, count)


def _out_cases(op, device, count):
    for number, sample in enumerate(spread(op.sample_inputs(device, torch.float32), max(1, count // 2))):
        inputs = (sample.input, sample.args, sample.kwargs)
        try:
            result = _call(op.op, inputs, (), torch.float32)
        except Exception:
            continue
        for lowered in mixtures(inputs):
            label = f"out=: sample {number}, 16-bit inputs {lowered}"
            yield Case(label, partial(_call_out, op.op, inputs, result, lowered))


def _call_out(function, inputs, result, lowered, dtype):
    out = tree_map(torch.zeros_like, result if isinstance(result, torch.Tensor) else tuple(result))
    return _call(partial(function, out=out), inputs, lowered, dtype)


def modules(device, count):
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        yield info.name, partial(_module_cases, info, device, count)


def _module_cases(info, device, count):
    samples = info.module_inputs_func(
        info, device=device, dtype=torch.float32, requires_grad=True, training=True
    )
    for number, sample in enumerate(spread(samples, count)):
        if sample.forward_input is None:
            continue
        built = sample.constructor_input
        module = info.module_cls(*built.args, **built.kwargs).to(device, torch.float32)
        inputs = (sample.forward_input.args, sample.forward_input.kwargs)
        for lowered in mixtures(inputs):
            for training in (True, False):
                label = f"{'train' if training else 'eval'}: sample {number}, 16-bit inputs {lowered}"
                yield Case(label, partial(_call_module, module, training, inputs, lowered))


def _call_module(module, training, inputs, lowered, dtype):
    args, kwargs = fresh(inputs, lowered, dtype)
    with torch.set_grad_enabled(training):
        # forward(), since a layer inside a model gets no return to fp32.
        return copy.deepcopy(module).train(training).forward(*args, **kwargs)
