"""Sharing one step's work among ranks and micro-batches. Every rank works out the same answer."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from stages.models.packing import Group, Layout, token_cost
from stages.train.examples import Example

Item = TypeVar("Item")


def split_to_fit(example: Example, layout: Layout, budget: int) -> Iterator[Example]:
    """Parts of an example that each fit the budget. A pair is never split, even if it does not fit."""
    runs = _runs(
        example.pairs, lambda pairs: token_cost([Example(example.prompt, pairs).group], layout), budget
    )
    return (Example(example.prompt, pairs) for pairs in runs)


def split_group(group: Group, layout: Layout, budget: int) -> Iterator[Group]:
    """Like `split_to_fit`, for a pass without gradients. Two responses always share their prompt."""
    if len(group.responses) <= 2:
        return iter([group])
    runs = _runs(
        group.responses, lambda responses: token_cost([Group(group.prompt, responses)], layout), budget
    )
    return (Group(group.prompt, responses) for responses in runs)


def _runs(items: Sequence[Item], cost: Callable[[list[Item]], int], budget: int) -> Iterator[list[Item]]:
    run = [items[0]]
    for item in items[1:]:
        if cost([*run, item]) > max(budget, cost(run)):
            yield run
            run = []
        run.append(item)
    yield run


def micro_batches(
    items: Sequence[Item], group_of: Callable[[Item], Group], layout: Layout, budget: int, ranks: int
) -> list[list[list[Item]]]:
    """For each rank, equally many micro-batches. An empty one stands for a filler pass."""
    groups = [group_of(item) for item in items]
    costs = [token_cost([group], layout) for group in groups]
    loads = [0] * ranks
    packs: list[list[list[int]]] = [[] for _ in range(ranks)]
    # Largest first, each to the least loaded rank and into its first pack with room.
    for index in sorted(range(len(items)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        loads[rank] += costs[index]
        for pack in packs[rank]:
            if token_cost([groups[member] for member in (*pack, index)], layout) <= budget:
                pack.append(index)
                break
        else:
            packs[rank].append([index])
    passes = max(map(len, packs))
    return [
        [[items[index] for index in pack] for pack in own] + [[] for _ in range(passes - len(own))]
        for own in packs
    ]
