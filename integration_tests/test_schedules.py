"""The orders in which a step is computed, on drawn graphs."""

import random

import pytest
from dist_common.memory.graph import Node, peak
from dist_common.memory.recomputation import with_recomputation
from dist_common.memory.stages import in_stages

pytestmark = pytest.mark.one_topology


def training_graph(layers, draw):
    """A chain with skips, and its backward pass. An operation is its name."""
    forward = [Node("input", [], 1)]
    for index in range(layers):
        inputs = [forward[-1], *draw.sample(forward[-3:], draw.random() < 0.3)]
        forward.append(Node(index, inputs, draw.choice([100, 100, 400]), draw.random() < 0.95))
    backward = [forward[-1]]
    for node in reversed(forward):
        backward.append(Node(f"gradient {node.operation}", [backward[-1], node], 100, True))
    return forward + backward[1:]


def meanings(nodes):
    found = {}
    for node in nodes:  # An input that comes later would be missing.
        found[node] = hash((node.operation, *(found[source] for source in node.inputs)))
    return found


@pytest.mark.parametrize("seed", range(20))
def test_recomputing_keeps_the_result_and_lowers_the_peak(seed):
    draw = random.Random(seed)
    nodes = training_graph(draw.randrange(60, 200), draw)
    order, (end,) = with_recomputation(nodes, nodes[-1:], draw.choice([1, 2]))
    assert meanings(order)[end] == meanings(nodes)[nodes[-1]]
    assert [n.operation for n in order if not n.is_pure] == [
        n.operation for n in nodes if not n.is_pure
    ]
    assert peak(order, [end]) < peak(nodes, nodes[-1:]) / 2


def test_a_masked_loss_takes_one_pass_over_the_model():
    sources = {
        "mask": [],
        "count": ["mask"],
        "forward": [],
        "loss": ["forward"],
        "scale": ["count"],
        "backward": ["forward", "scale"],
        "gradient": ["backward"],
        "update": ["gradient"],
    }
    stages = in_stages(sources, {"count", "loss", "gradient"}, {"mask", "forward", "backward"})
    assert [(stage.once, stage.body, stage.totals) for stage in stages] == [
        ([], ["mask"], ["count"]),
        (["scale"], ["forward", "backward"], ["loss", "gradient"]),
        (["update"], [], []),
    ]
