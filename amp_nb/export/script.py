"""The code that a torchrun script has besides the cell's own."""

START = """\
dist.init_process_group("{backend}")
if dist.get_rank() > 0:
    sys.stdout = open(os.devnull, "w")  # only rank 0 prints
"""

SHARD = '''\
def shard(loader, epochs=itertools.count()):
    """This process's share of each batch, in a new order each time if the loader shuffles."""
    batch_size, left_over = divmod(loader.batch_size, dist.get_world_size())
    if left_over:
        raise ValueError("Make the batch size a multiple of the number of processes.")
    sampler = DistributedSampler(loader.dataset, shuffle=isinstance(loader.sampler, RandomSampler))
    sampler.set_epoch(next(epochs))
    return DataLoader(
        loader.dataset,
        batch_size,
        sampler=sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
    )
'''
SHARD_IMPORTS = (
    "import itertools",
    "from torch.utils.data import DataLoader, DistributedSampler, RandomSampler",
)

DDP = '''\
@functools.cache
def ddp(model):
    """One wrapper per model. The model keeps its name, its attributes and its state_dict keys."""
    return DistributedDataParallel(model)
'''
DDP_IMPORTS = ("import functools", "from torch.nn.parallel import DistributedDataParallel")

FSDP = '''\
def fsdp(model):
    """Shard a model in place: each repeated block by itself, then the rest."""
    mesh = init_device_mesh("{device}", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy({policy}cast_forward_inputs=False)

    def share_statistics(norm, inputs):
        if not norm.training:
            for buffer in norm.buffers():
                dist.broadcast(buffer, 0)

    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(share_statistics)
        if "Norm" in type(module).__name__ and not list(module.children()):  # these stay in fp32
            fully_shard(module, mesh=mesh)
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    blocks = [block for each in lists for block in each if not isinstance(block, torch.nn.ModuleList)]
    for module in [*reversed(blocks), model]:
        if not isinstance(module, FSDPModule):
            fully_shard(module, mesh=mesh, mp_policy=policy)
'''
FSDP_IMPORTS = (
    "from torch.distributed.device_mesh import init_device_mesh",
    "from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard",
)

WHOLE_STATE = '''\
def whole_state_dict(model):
    """The unsharded weights. Every process has to call this."""
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
'''
WHOLE_STATE_IMPORTS = (
    "from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict",
)
