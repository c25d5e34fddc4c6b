"""With several GPUs, has the clock and the memory figures follow the GPUs that hold the run's models."""

from torch import nn

from amp_nb.backends.cuda import CudaBackend
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.state.models import Model


class ModelDevices(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        backend = run.backend
        if isinstance(backend, CudaBackend) and run.plan.runtime.device_count > 1:

            def follow(module: nn.Module, model: Model) -> None:
                backend.follow(weight.device for weight in module.parameters())

            run.events.model.listen(follow, Phase.SAVE)
