"""Gives the plans of FSDP ranks the same sequence of passes, in which every layer is a collective call.

A plan is a tree: a shared prefix's forward pass precedes its micro-batches and nested prefixes, and its backward pass
follows them. Each rank fills a common tree with its own passes, and the rest of it with dummy ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from rlmods.learners.micro_batch_plan import MicroBatch
from rlmods.models.prefix_cache import DummyPrefix, SharedPrefix


class PlanShape(NamedTuple):
    """The structure of a plan, or of the part that starts with one shared prefix."""

    micro_batch_count: int = 0
    """Including those of `children`."""
    children: tuple[PlanShape, ...] = ()


@dataclass
class _PlanNode:
    prefix: SharedPrefix | None = None
    micro_batches: list[MicroBatch] = field(default_factory=list)
    """Those whose longest cached prefix is `prefix`."""
    children: list[_PlanNode] = field(default_factory=list)

    def get_shape(self) -> PlanShape:
        children = tuple(child.get_shape() for child in self.children)
        return PlanShape(len(self.micro_batches) + sum(child.micro_batch_count for child in children), children)


def get_plan_shape(plan: Sequence[MicroBatch]) -> PlanShape:
    return _build_tree(plan).get_shape()


def align_plan(plan: Sequence[MicroBatch], rank_shapes: Sequence[PlanShape], dummy_rows: list[int]) -> list[MicroBatch]:
    """Return the micro-batches of `plan` in a plan whose shape depends only on `rank_shapes`, those of all ranks."""
    aligned_plan: list[MicroBatch] = []
    pending: list[MicroBatch] = []  # A stack, so a nested prefix's vacancies take the micro-batches of its ancestors.

    def fill_node(node: _PlanNode, shape: PlanShape, prefix: SharedPrefix | None) -> None:
        pending.extend(reversed(node.micro_batches))
        for child, child_shape in zip_longest(node.children, shape.children):
            if child is None:
                fill_node(_PlanNode(), child_shape, DummyPrefix(prefix))
            else:
                assert child.prefix is not None  # Only the root has none.
                fill_node(child, child_shape, SharedPrefix(child.prefix.tokens, prefix, is_collective=True))
        for _ in range(shape.micro_batch_count - sum(child.micro_batch_count for child in shape.children)):
            micro_batch = pending.pop() if pending else MicroBatch(dummy_rows, is_dummy=True)
            aligned_plan.append(replace(micro_batch, prefix=prefix, finished_prefixes=[]))
        if prefix:
            aligned_plan[-1].finished_prefixes.append(prefix)

    fill_node(_build_tree(plan), _merge_shapes(rank_shapes), None)
    return aligned_plan


def _build_tree(plan: Sequence[MicroBatch]) -> _PlanNode:
    """Return the tree of `plan`. Children are sorted by size, so that similar ones are paired across ranks."""
    nodes: dict[SharedPrefix | None, _PlanNode] = {None: _PlanNode()}

    def get_node(prefix: SharedPrefix | None) -> _PlanNode:
        if prefix is not None and prefix not in nodes:
            nodes[prefix] = _PlanNode(prefix)
            get_node(prefix.parent).children.append(nodes[prefix])
        return nodes[prefix]

    for micro_batch in plan:
        get_node(micro_batch.prefix).micro_batches.append(micro_batch)
    for node in nodes.values():
        node.children.sort(key=lambda child: -child.get_shape().micro_batch_count)
    return nodes[None]


def _merge_shapes(shapes: Sequence[PlanShape]) -> PlanShape:
    """Return a shape that contains each of `shapes`."""
    children = tuple(map(_merge_shapes, zip_longest(*(shape.children for shape in shapes), fillvalue=PlanShape())))
    nested_count = sum(child.micro_batch_count for child in children)
    return PlanShape(max(nested_count, *(shape.micro_batch_count for shape in shapes)), children)
