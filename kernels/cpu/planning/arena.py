"""Plans the arena from the schedule: a part that all threads share, and then one for each thread."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from litekiln.graph.extents import is_fixed, typical
from litekiln.graph.integers import round_up
from litekiln.kernels.blobs import SLACK_BYTES
from litekiln.kernels.cpu.planning.layout import CACHE_LINE
from litekiln.kernels.cpu.planning.memory import Memory, Scope
from litekiln.kernels.cpu.planning.schedule import (
    Allocate,
    For,
    ForBands,
    ForImages,
    If,
    Node,
    Run,
    While,
    nodes_in,
    runs_in,
)
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.passes.plan import Lifetime, place_in_arena
from litekiln.kernels.size_code import Size, SizeCode

Loop = For | While | If | ForImages | ForBands  # an If has one round, or none

STATUS_OFFSET = 0  # in the slack before the first buffer, which nothing else writes


@dataclass(frozen=True)
class Arena:
    """Offsets are those of the first thread's copies. Each further thread's are `thread_bytes` on."""

    offsets: dict[Buffer, Size]  # of each owner
    scratch_offset: Size
    shared_bytes: Size
    thread_bytes: Size


def plan_arena(root: Allocate, memory: Memory, scratch_bytes: int, code: SizeCode) -> Arena:
    """`code` gains the arithmetic that must wait for the free sizes."""
    offsets: dict[Buffer, Size] = {}
    ends: dict[Scope, Size] = {}
    end: Size = SLACK_BYTES
    for scope in Scope:  # loops of one scope run one after another, so they all start at the same place
        start = end
        for node in nodes_in(root):
            if isinstance(node, Allocate) and node.scope is scope:
                own, stop = _place(node, memory, start, code)
                offsets, end = offsets | own, code.maximum(end, stop)
        ends[scope] = end
    shared_bytes = ends[Scope.PROGRAM]
    thread_bytes = code.subtract(code.add(end, round_up(scratch_bytes, CACHE_LINE)), shared_bytes)
    return Arena(offsets, end, shared_bytes, thread_bytes)


def _place(node: Allocate, memory: Memory, start: Size, code: SizeCode) -> tuple[dict[Buffer, Size], Size]:
    """Each buffer's offset, and where they all end.

    With free sizes, buffers keep the order that suits the typical sizes. Each starts where those end that
    lie just below it at some time in its life.
    """
    sizes, spans = {owner: memory.byte_count(owner) for owner in node.buffers}, lifetimes(node, memory)
    usual, usual_end = place_in_arena({owner: typical(size) for owner, size in sizes.items()}, spans)
    if is_fixed(*sizes.values()):
        return {owner: code.add(start, offset) for owner, offset in usual.items()}, code.add(start, usual_end)
    offsets: dict[Buffer, Size] = {}
    tops: dict[int, Size] = {}  # of what has been placed so far, at each step
    for owner in sorted(usual, key=usual.__getitem__):
        life = range(spans[owner][0], spans[owner][1] + 1)
        offsets[owner] = reduce(code.maximum, dict.fromkeys(tops.get(step, start) for step in life))
        tops |= dict.fromkeys(life, code.add(offsets[owner], sizes[owner]))
    return offsets, reduce(code.maximum, dict.fromkeys(tops.values()))


def lifetimes(allocation: Allocate, memory: Memory) -> dict[Buffer, Lifetime]:
    """Of its buffers, counted in the steps of its body."""
    positions = {run: position for position, run in enumerate(runs_in(allocation))}
    own = set(allocation.buffers)
    spans: dict[Buffer, Lifetime] = {}
    for run, position in positions.items():
        for owner in _owners_used(run, memory):
            if owner in own:
                spans[owner] = spans.get(owner, (position,))[0], position
    loops = [node for node in nodes_in(allocation) if isinstance(node, Loop)]
    for loop in reversed(loops):
        inside = [positions[run] for run in runs_in(loop)]
        for owner in own.intersection(_owners_used(loop, memory)) if inside else ():
            first, last = spans[owner]
            is_local = inside[0] <= first and last <= inside[-1]
            if not is_local or _outlasts_a_round(owner, loop, allocation):
                spans[owner] = min(first, inside[0]), max(last, inside[-1])
    return spans


def _owners_used(node: Node, memory: Memory) -> list[Buffer]:
    steps = [run.step for run in runs_in(node)]
    buffers = [buffer for step in steps for buffer in step.reads + step.writes]
    buffers += [loop.counter for loop in nodes_in(node) if isinstance(loop, For)]
    buffers += [test.flag for test in nodes_in(node) if isinstance(test, While | If)]
    return [memory.location(buffer).owner for buffer in buffers]


def _outlasts_a_round(owner: Buffer, loop: Loop, allocation: Allocate) -> bool:
    """For a buffer that only this loop uses."""
    if isinstance(loop, While | If):
        return False
    if isinstance(loop, For):
        return owner is loop.counter
    if allocation.scope is Scope.PROGRAM or loop not in allocation.body:  # each round has a part of it
        return True
    return any(slide.buffer is owner for run in loop.body if isinstance(run, Run) for slide in run.slides)
