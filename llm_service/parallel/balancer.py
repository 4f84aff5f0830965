"""The expert load balancer (EPLB). The ranks of a stage all run it after the same steps, and make the same plans."""

import logging
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llm_service.parallel.balance import imbalance, rebalance
from llm_service.parallel.dispatch import RoutedLayer
from llm_service.parallel.group import Group
from llm_service.parallel.layout import EplbConfig

log = logging.getLogger(__name__)


class Balancer:
    def __init__(self, layers: Sequence[RoutedLayer], counts: Tensor, group: Group, config: EplbConfig) -> None:
        """`counts` [layers, experts] are the tokens so far, which the caller keeps adding to."""
        self._layers = layers
        self._counts = counts
        self._before_window = torch.zeros_like(counts)
        self._group = group
        self._config = config
        self._num_steps = 0
        self._waiting: deque[tuple[RoutedLayer, np.ndarray]] = deque()

    def after_step(self) -> None:
        """Moves one layer's experts at a time, so that no step is held up for long."""
        interval = self._config.step_interval
        self._num_steps += 1
        if self._num_steps % interval == 0:
            self._close_window()
        if (self._num_steps + min(self._config.window_size, interval)) % interval == 0:
            self._before_window.copy_(self._counts)
        num_due = -(-len(self._layers) // interval)
        for _ in range(min(num_due, len(self._waiting))):
            layer, loads = self._waiting.popleft()
            placement = layer.placement
            planned = rebalance(placement.experts, loads, placement.sets.size)
            if planned != placement.experts:
                placement.move(planned, layer.expert_tensors(), self._group)

    def _close_window(self) -> None:
        all_loads = self._group.broadcast(self._counts - self._before_window).cpu().numpy()
        self._waiting.extend(zip(self._layers, all_loads, strict=True))
        if self._config.log_balancedness and self._group.rank == 0:
            ratios = [
                imbalance(layer.placement.experts, loads, layer.placement.sets.size) for layer, loads in self._waiting
            ]
            log.info(
                "The fullest rank had %.2f times the mean of expert tokens, and %.2f times in the worst layer.",
                np.mean(ratios),
                max(ratios),
            )
