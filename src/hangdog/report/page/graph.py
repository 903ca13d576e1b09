"""Lays out who waits for whom: a column of boxes, with links back on its left and links that skip on its right."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...model.report import Link, Position
from ..words import count

MOST_LINKS = 9
BOX_WIDTH, BOX_HEIGHT, GAP = 340, 64, 48
LABEL_ROOM, LANE = 210, 14


@dataclass
class Box:
    name: str
    y: int
    position: Position | None
    end: str | None
    is_gone: bool


@dataclass
class Arrow:
    link: Link
    path: str
    label: tuple[int, int]
    anchor: str
    in_cycle: bool


@dataclass
class GraphLayout:
    """Holds the positions of the boxes and arrows in the picture of waits. The boxes' left edge is at x = 0."""

    boxes: list[Box]
    arrows: list[Arrow]
    left: int
    width: int
    height: int
    left_out: int
    box_width: int = BOX_WIDTH
    box_height: int = BOX_HEIGHT


def layout(chain: Sequence[Link], positions: Sequence[Position]) -> GraphLayout | None:
    if not chain:
        return None
    links, left_out = _shorten(chain)
    names = dict.fromkeys(name for link in links for name in (link.waiter, link.target))
    tops = {name: row * (BOX_HEIGHT + GAP) for row, name in enumerate(names)}
    ends = {link.target: link.end for link in links if link.end in ("dead-end", "may-move")}
    known = {position.who: position for position in reversed(positions)}
    arrows, lanes = _arrows(links, tops)
    left, right = (LABEL_ROOM + LANE * lanes[side] if lanes[side] else 2 for side in (-1, 1))
    gone = {link.target for link in links if link.fate}
    boxes = [Box(name, top, known.get(name), ends.get(name), name in gone) for name, top in tops.items()]
    return GraphLayout(boxes, arrows, -left, left + BOX_WIDTH + max(right, 120), boxes[-1].y + BOX_HEIGHT + 4, left_out)


def _arrows(links: Sequence[Link], tops: dict[str, int]) -> tuple[list[Arrow], Counter[int]]:
    """Return an SVG arrow for each wait, and how many arrows run to the left (-1) and right (1) of the boxes."""
    closed = any(link.end == "cycle" for link in links)
    lanes: Counter[int] = Counter()
    exits: Counter[tuple[int, int]] = Counter()
    arrows = []
    for link in links:
        start, stop = tops[link.waiter], tops[link.target]
        in_cycle = link.end == "cycle" or (closed and _reaches(links, link.target, link.waiter))
        if stop - start == BOX_HEIGHT + GAP and not exits[start, 0]:
            exits[start, 0] += 1
            path = f"M{BOX_WIDTH // 2} {start + BOX_HEIGHT}V{stop - 2}"
            arrows.append(Arrow(link, path, (BOX_WIDTH // 2 + 12, stop - GAP // 2 + 2), "start", in_cycle))
            continue
        side, edge = (1, BOX_WIDTH) if stop > start else (-1, 0)
        lane = edge + side * (LABEL_ROOM + LANE * lanes[side])
        leaves = start + BOX_HEIGHT - 10 - 20 * (exits[start, side] % 2)
        lanes[side] += 1
        exits[start, side] += 1
        path = f"M{edge} {leaves}H{lane}V{stop + 12}H{edge + side * 2}"
        arrows.append(Arrow(link, path, (edge + side * 10, leaves - 6), "start" if side > 0 else "end", in_cycle))
    return arrows, lanes


def _shorten(chain: Sequence[Link]) -> tuple[list[Link], int]:
    """Return a long chain of waits without its middle, and how many links were dropped with no summary arrow."""
    if len(chain) <= MOST_LINKS:
        return list(chain), 0
    head, middle, tail = chain[:3], chain[3:-2], chain[-2:]
    if all(one.end is None and one.target == other.waiter for one, other in pairwise(middle)):
        via = f"through {count(len(middle), 'wait')}"
        return [*head, Link(middle[0].waiter, middle[-1].target, via, middle[-1].end), *tail], 0
    return [*head, *tail], len(middle)


def _reaches(links: Sequence[Link], start: str, goal: str) -> bool:
    seen = {start}
    for _ in links:
        seen |= {link.target for link in links if link.waiter in seen}
    return goal in seen
