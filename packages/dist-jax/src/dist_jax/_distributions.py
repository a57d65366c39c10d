"""How variables are laid out over the devices."""

from collections.abc import Sequence
from typing import Any, final

from keras.distribution import DataParallel, TensorLayout


@final
class OwnDistribution(DataParallel):
    """Data parallelism; with `shard`, each device also holds only its part of every weight."""

    def __init__(self, devices: Sequence[Any], shard: bool) -> None:
        super().__init__(devices=list(devices), auto_shard_dataset=False)
        self._shard = shard

    def get_variable_layout(self, variable: Any) -> Any:
        # The rule goes by shape alone, so an optimizer's slots line up with their weight.
        count = self.device_mesh.devices.size
        divisible = [axis for axis, size in enumerate(variable.shape) if size % count == 0]
        is_metric = variable.synchronization == "on_read"
        axes = [None] * len(variable.shape)
        if self._shard and divisible and not is_metric and "float" in variable.dtype:
            axes[max(divisible, key=lambda axis: variable.shape[axis])] = self.batch_dim_name
        return TensorLayout(axes, self.device_mesh)
