"""Plans where experts go, so that each set of ranks gets about as many tokens. A plan moves few experts.

`experts` lists the expert in each slot, set by set. `loads` has the tokens of each expert, which its copies share.
"""

import heapq

import numpy as np

_EVEN_ENOUGH = 1.02  # no expert is moved for less
_WORTH_MOVING = 0.01  # the least fall in the imbalance for which a plan is carried out


def imbalance(experts: list[int], loads: np.ndarray, num_sets: int) -> float:
    """The fullest set's load over the mean."""
    totals = _slot_loads(np.array(experts), loads).reshape(num_sets, -1).sum(1)
    return float(totals.max() / totals.mean()) if totals.any() else 1.0


def rebalance(experts: list[int], loads: np.ndarray, num_sets: int) -> list[int]:
    """A better placement, or the same one."""
    before = imbalance(experts, loads, num_sets)
    if before <= _EVEN_ENOUGH:
        return experts
    slots = np.array(experts).reshape(num_sets, -1)
    _set_copies(slots, loads, _count_copies(loads, slots.size, num_sets))
    _swap_until_even(slots, loads)
    planned: list[int] = slots.flatten().tolist()
    return planned if imbalance(planned, loads, num_sets) < before - _WORTH_MOVING else experts


def _slot_loads(slots: np.ndarray, loads: np.ndarray) -> np.ndarray:
    return (loads / np.bincount(slots.flatten()))[slots]


def _count_copies(loads: np.ndarray, num_slots: int, num_sets: int) -> np.ndarray:
    """Each spare slot goes to the expert whose copies are the busiest."""
    copies = np.ones(len(loads), np.int64)
    busiest = [(-float(load), expert) for expert, load in enumerate(loads)]
    heapq.heapify(busiest)
    for _ in range(num_slots - len(loads)):
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        if copies[expert] < num_sets:
            heapq.heappush(busiest, (-loads[expert] / copies[expert], expert))
    return copies


def _set_copies(slots: np.ndarray, loads: np.ndarray, copies: np.ndarray) -> None:
    """Gives the slots of copies that are no longer wanted to the new ones: the busiest first, to the lightest set."""
    load_each = loads / copies
    surplus = np.bincount(slots.flatten()) - copies
    is_free = np.zeros(slots.shape, bool)
    for expert in np.flatnonzero(surplus > 0):
        is_free.flat[np.flatnonzero(slots == expert)[-surplus[expert] :]] = True
    totals = (load_each[slots] * ~is_free).sum(1)
    missing = np.repeat(np.arange(len(loads)), np.maximum(0, -surplus))
    for expert in sorted(missing, key=lambda expert: -load_each[expert]):
        lightest = np.where(is_free.any(1), totals, np.inf).argmin()
        place = lightest, is_free[lightest].argmax()
        slots[place] = expert
        is_free[place] = False
        totals[lightest] += load_each[expert]


def _swap_until_even(slots: np.ndarray, loads: np.ndarray) -> None:
    """Each swap takes a slot of the fullest set, and is the one that leaves the fuller of its two sets the lightest."""
    slot_loads = _slot_loads(slots, loads)
    for _ in range(slots.size):
        totals = slot_loads.sum(1)
        fullest = totals.argmax()
        if totals[fullest] <= _EVEN_ENOUGH * totals.mean():
            return
        handed_over = slot_loads[fullest][:, None, None] - slot_loads  # [its slot, other set, that set's slot]
        peaks = np.maximum(totals[fullest] - handed_over, totals[:, None] + handed_over)
        own, other_set, other = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[own, other_set, other] >= totals[fullest]:
            return
        for table in (slots, slot_loads):
            table[fullest, own], table[other_set, other] = table[other_set, other], table[fullest, own]
