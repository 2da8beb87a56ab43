"""Which nodes should train, and which wait on standby. These are pure functions, so all nodes choose alike."""

from collections.abc import Iterator
from itertools import combinations
from math import log2

from rdzv.sync.speed.forecast import Forecast, Node, Nodes

# How much faster another set of nodes must be. A forecast for a node that has never trained is the least sure.
GAIN_TO_SHRINK, GAIN_TO_GROW, GAIN_TO_SWAP = 1.025, 1.04, 1.1
REGROUP_SECONDS = 0.5
MOST_NODES_TRIED_IN_FULL = 5


def choose(forecast: Forecast, fewest: int, steps_left: int) -> list[Node]:
    """The nodes that would end the run soonest, counting what it takes to change over to them."""
    options = [nodes for nodes in _options(forecast) if len(nodes) >= min(fewest, len(forecast.nodes))]
    return min(options, key=lambda nodes: _seconds_to_the_end(forecast, nodes, max(1, steps_left)))


def holds_later_state(forecast: Forecast, node: Node, chosen: Nodes, doubt_seconds: float) -> bool:
    """Whether it is so far ahead that it should pass its state on. The others' steps may be `doubt_seconds` old."""
    ahead = node.step - max(each.step for each in [*chosen, *forecast.training])
    if ahead <= 0 or node is not max(forecast.nodes, key=lambda each: each.step):
        return False
    return ahead * forecast.step_seconds(chosen) > forecast.heal_seconds([node, *chosen]) + doubt_seconds


def _seconds_to_the_end(forecast: Forecast, nodes: Nodes, steps_left: int) -> float:
    training, seconds = forecast.training, steps_left * forecast.step_seconds(nodes)
    if nodes == training:
        return seconds
    if not training:
        return seconds * GAIN_TO_SHRINK ** (len(nodes) - 1) + forecast.heal_seconds(nodes)
    adds, drops = any(not node.is_training for node in nodes), any(node not in nodes for node in training)
    margin = GAIN_TO_SWAP if adds and drops else GAIN_TO_GROW if adds else GAIN_TO_SHRINK
    return seconds * margin + REGROUP_SECONDS + forecast.heal_seconds(nodes)


def _options(forecast: Forecast) -> Iterator[list[Node]]:
    """Each in the order of seniority. Among many nodes: the fastest few of those whose links are good enough."""
    nodes = forecast.nodes
    if forecast.training:
        yield forecast.training
    if len(nodes) <= MOST_NODES_TRIED_IN_FULL:
        yield from (list(each) for size in range(len(nodes)) for each in combinations(nodes, size + 1))
        return
    grades = {node.id: round(log2(min(forecast.link_of(node).bytes_per_second, 1e12))) for node in nodes}
    for grade in sorted(set(grades.values())):
        ranked = sorted((node for node in nodes if grades[node.id] >= grade), key=lambda node: -node.batches_per_second)
        for size in range(len(ranked)):
            ids = {node.id for node in ranked[: size + 1]}
            yield [node for node in nodes if node.id in ids]
