"""Carries bytes between the processes, through their CPUs."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

# Far from those that the strategies count up to.
_GROUP_KEY = 1 << 30


def all_to_all(device: str, processes: int) -> Callable[[Any], Any]:
    """`device` is one of this process's."""
    cpu = tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()
    # A key stands for one shape.
    keys: dict[int, int] = defaultdict(itertools.count(1).__next__)

    def carry(rows: Any) -> Any:
        with tf.init_scope(), tf.device(cpu):
            received = tf.raw_ops.CollectiveAllToAllV2(
                input=rows.view(np.int32),
                group_size=processes,
                group_key=_GROUP_KEY,
                instance_key=keys[rows.shape[1]],
                ordering_token=[],
            )
        return np.asarray(received).view(np.uint8)

    return carry
