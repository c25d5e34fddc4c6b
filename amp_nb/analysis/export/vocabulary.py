"""Which calls autocast can change. A call that no list here names is put under autocast."""

import sys

# Neither autocast nor the dtype of their input changes what these do.
INERT = frozenset(
    ["abs", "all", "any", "append", "arange", "argmax", "argmin", "argsort", "as_tensor", "bool", "cat", "chunk", "clamp", "clamp_", "clip", "clone", "close", "contiguous", "copy_", "cpu", "cuda", "data_ptr", "detach", "device", "dim", "double", "empty", "empty_like", "eq", "equal", "expand", "expand_as", "extend", "eye", "fill_", "flatten", "flip", "float", "format", "from_numpy", "full", "full_like", "gather", "ge", "get", "gt", "index_select", "int", "is_available", "is_tensor", "isfinite", "isinf", "isnan", "item", "items", "join", "keys", "le", "linspace", "load", "load_state_dict", "long", "lt", "manual_seed", "manual_seed_all", "max", "min", "ne", "no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "nonzero", "numel", "numpy", "ones", "ones_like", "permute", "pop", "rand", "rand_like", "randint", "randn", "randn_like", "randperm", "repeat", "requires_grad_", "reshape", "save", "set_description", "set_postfix", "sigmoid", "size", "sort", "split", "squeeze", "stack", "state_dict", "synchronize", "t", "tanh", "tensor", "to", "tolist", "topk", "transpose", "tril", "triu", "type", "unbind", "unsqueeze", "update", "values", "view", "view_as", "where", "zero_", "zeros", "zeros_like", "add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_", "normal_", "uniform_", "one_hot", "mean", "std", "var", "sqrt", "square", "sin", "cos", "round", "sign", "compile", "parameters", "named_parameters", "train", "eval", "backward", "step", "zero_grad", "add_scalar", "add_scalars", "get_last_lr", "allclose", "finfo", "set_num_threads", "empty_cache"]
) - {"cat", "stack", "square"}

# Autocast raises these to fp32, so they differ only when a 16-bit tensor reaches them.
WIDENED = frozenset(
    ["cat", "stack", "square", "sum", "prod", "cumsum", "norm", "exp", "log", "log1p", "pow", "rsqrt", "softmax", "log_softmax", "logsumexp"]
)

# Their calls do no torch arithmetic.
PLAIN_PACKAGES = sys.stdlib_module_names | frozenset(
    ["IPython", "PIL", "matplotlib", "numpy", "pandas", "scipy", "seaborn", "sklearn", "tqdm", "wandb", "torch_xla", "amp_nb"]
)
PLAIN_TORCH_PREFIXES = (
    "torch.utils.data",
    "torch.utils.tensorboard",
    "torch.optim",
    "torch.nn.init",
    "torch.cuda",
    "torch.profiler",
    "torchvision.datasets",
)

# These run the loop, or its backward, themselves.
FRAMEWORKS = frozenset(
    ["accelerate", "deepspeed", "fastai", "ignite", "keras", "lightning", "lightning_fabric", "pytorch_lightning", "skorch", "trl"]
)
THREADS = frozenset({"threading", "concurrent", "multiprocessing", "joblib"})

CLIPPERS = frozenset({"clip_grad_norm_", "clip_grad_value_", "clip_grad_norm", "clip_grads_with_norm_"})
GRADIENT_HOOKS = frozenset(
    ["register_hook", "register_prehook", "register_backward_hook", "register_full_backward_hook", "retain_grad", "register_full_backward_pre_hook", "register_post_accumulate_grad_hook", "register_multi_grad_hook", "register_module_full_backward_hook"]
)
