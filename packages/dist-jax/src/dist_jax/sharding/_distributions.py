"""How variables are laid out over the devices."""

import weakref
from collections.abc import Sequence
from typing import Any, final

from keras.distribution import DataParallel, TensorLayout


@final
class OwnDistribution(DataParallel):
    """Data parallelism; with `shard`, each device also holds only its part of every weight."""

    def __init__(self, devices: Sequence[Any], shard: bool) -> None:
        super().__init__(devices=list(devices), auto_shard_dataset=False)
        self._shard = shard
        #: By their ids, the variables that are sharded because they did not fit.
        self.spread: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.moves = 0
        #: While it is, steps are planned as if `shard` had not been asked for.
        self.is_pretending = False

    def is_sharded(self, variable: Any) -> bool:
        return (self._shard and not self.is_pretending) or id(variable) in self.spread

    def get_variable_layout(self, variable: Any) -> Any:
        return self.layout_of(variable, self.is_sharded(variable))

    def layout_of(self, variable: Any, is_sharded: bool) -> Any:
        # The rule goes by shape alone, so an optimizer's slots line up with their weight.
        chosen = axis_to_shard(variable.shape, self.device_mesh.devices.size)
        is_metric = variable.synchronization == "on_read"
        # Normalization's statistics become constants of a step, which every process must hold.
        stays_whole = is_metric or variable.name in ("mean", "variance")
        axes = [None] * len(variable.shape)
        # Quantized weights are bytes; wider integers are seeds and counters.
        is_weight = "float" in variable.dtype or variable.dtype.endswith("int8")
        if is_sharded and chosen is not None and not stays_whole and is_weight:
            axes[chosen] = self.batch_dim_name
        return TensorLayout(axes, self.device_mesh)


def axis_to_shard(shape: Sequence[int], devices: int) -> int | None:
    """The largest that divides evenly."""
    divisible = [axis for axis, size in enumerate(shape) if size % devices == 0]
    return max(divisible, key=shape.__getitem__, default=None)
