"""What the user is told about memory."""

from collections.abc import Mapping

from ..contract import Mode, Model, Need, Way
from ..execution import ExecutionContext
from ..model import optimizers_of, state_bytes
from ._limit import Limit


def size_text(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1e3:.1f} kB"


def choice(rows: int, limit: Limit, needs: Mapping[Way, Need], way: Way, work: float) -> str:
    extra = f"about {work - 1:.0%} more arithmetic" if work > 1.01 else "no more arithmetic"
    return (
        f"would need {size_text(next(iter(needs.values())).peak)} for {rows:,} rows, and "
        f"{_available(limit)}. It is computed {way}, which takes {size_text(needs[way].peak)} "
        f"and {extra}{', with more traffic between the devices' * bool(way.spread)}."
    )


def refusal(
    model: Model, mode: Mode, context: ExecutionContext, limit: Limit, needs: Mapping[Way, Need]
) -> str:
    way = min(needs, key=needs.__getitem__)
    least, weights = needs[way], state_bytes(model.weights)
    slots = state_bytes(v for optimizer in optimizers_of(model) for v in optimizer.variables)
    slots, gradients = (
        n * (mode == "train") for n in (slots, state_bytes(model.trainable_weights))
    )
    held = f"The weights take {size_text(weights)}"
    if mode == "train":
        held += f", their gradients {size_text(gradients)} and the optimizer {size_text(slots)}"
    lines = [
        f"{model.name}.{mode}_step does not fit: it needs {size_text(least.peak)} on each device "
        f"even {way}, and {_available(limit)}. {held}."
    ]
    state = (weights + slots + gradients) / (context.num_replicas_in_sync if way.spread else 1)
    if state > limit.free / 2:
        lines += ["Train fewer weights, by freezing layers or with LoRA."] * bool(gradients)
        lines += ["Use an optimizer with less state, such as Adafactor."] * (slots > gradients)
        lines += ["Use more devices on JAX, where the state is spread over them."]
    if least.peak - state > limit.free / 2:
        lines += ["Make each row smaller, or the model."] * (way.rows == 1)
        lines += ["Use a smaller batch_size, or more devices."] * (
            way.rows != 1 or least.fixed > 2 * state
        )
        if model.compute_dtype == "float32" and context.device_type != "cpu":
            lines += ["Pass precision='auto', which about halves the activations."]
    lines += ["Raise memory_limit."] * limit.is_given
    return "\n- ".join(lines)


def advice(model: Model) -> str:
    """For an error that the plan has not foreseen."""
    if model.run_eagerly:
        return "keras-dist: a step that runs eagerly is not fitted to memory. Drop run_eagerly."
    return (
        "keras-dist: the device had less memory than was planned for. Pass a lower memory_limit, "
        "and the batch is computed in smaller pieces, with the same numbers."
    )


def _available(limit: Limit) -> str:
    size = size_text(limit.free)
    return f"memory_limit is {size}" if limit.is_given else f"{size} is free"
