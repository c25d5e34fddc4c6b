"""Which calls autocast can change. A call that no list here names is put under autocast."""

import sys


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Neither autocast nor the dtype of their input changes what these do.
INERT = _words("""
    abs add add_ add_scalar add_scalars all allclose any append arange argmax argmin argsort as_tensor
    backward bool chunk clamp clamp_ clip clone close compile contiguous copy_ cos cpu cuda data_ptr
    detach device dim div div_ double empty empty_cache empty_like enable_grad eq equal eval expand
    expand_as extend eye fill_ finfo flatten flip float format from_numpy full full_like gather ge get
    get_last_lr gt index_select inference_mode int is_available is_tensor isfinite isinf isnan item
    items join keys le linspace load load_state_dict long lt manual_seed manual_seed_all max mean min
    mul mul_ named_parameters ne no_grad nonzero normal_ numel numpy one_hot ones ones_like parameters
    permute pop rand rand_like randint randn randn_like randperm repeat requires_grad_ reshape round
    save set_description set_grad_enabled set_num_threads set_postfix sigmoid sign sin size sort split
    sqrt squeeze state_dict std step sub sub_ synchronize t tanh tensor to tolist topk train transpose
    tril triu type unbind uniform_ unsqueeze update values var view view_as where zero_ zero_grad zeros
    zeros_like
""")

# Autocast raises these to fp32, so they differ only when a 16-bit tensor reaches them.
WIDENED = _words("""
    cat stack square sum prod cumsum norm exp log log1p pow rsqrt softmax log_softmax logsumexp
""")

# Their calls do no torch arithmetic.
PLAIN_PACKAGES = sys.stdlib_module_names | _words("""
    IPython PIL matplotlib numpy pandas scipy seaborn sklearn tqdm wandb torch_xla amp_nb
""")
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
FRAMEWORKS = _words("""
    accelerate deepspeed fastai ignite keras lightning lightning_fabric pytorch_lightning skorch trl
""")
THREADS = frozenset({"threading", "concurrent", "multiprocessing", "joblib"})

CLIPPERS = frozenset({"clip_grad_norm_", "clip_grad_value_", "clip_grad_norm", "clip_grads_with_norm_"})
GRADIENT_HOOKS = _words("""
    register_hook register_prehook register_backward_hook register_full_backward_hook retain_grad
    register_full_backward_pre_hook register_post_accumulate_grad_hook register_multi_grad_hook
    register_module_full_backward_hook
""")
