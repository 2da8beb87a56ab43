"""`sync=exact` and `sync=half`: every gradient is summed at every step, starting during the last backward pass."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from rdzv.base.devices import copy_tensors
from rdzv.sync.base import Exchange, Totals, dense_gradient, gradient_to_fill
from rdzv.sync.buckets import Buckets


class Summing(Exchange):
    def __init__(self, parameters: Sequence[nn.Parameter], factor: float, buckets: Buckets) -> None:
        super().__init__(parameters, factor)
        self._buckets = buckets
        self._sent = 0
        self._complete: set[int] = set()

    @contextmanager
    def during_last_backward(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, parameter in enumerate(self.parameters):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))
            yield

    def send(self) -> None:
        while self._sent < len(self._buckets.buckets):
            self._send_next()

    @torch.no_grad()
    def finish(self, totals: Totals) -> None:
        for bucket in self._buckets.buckets:
            used = [index for index in bucket.indices if totals.used[index]]
            gradients = [gradient_to_fill(self.parameters[index]) for index in used]
            sums = [self._buckets.slots[index] for index in used]
            if any(each.itemsize > bucket.flat.itemsize for each in gradients):  # the wider type rounds less
                copy_tensors(gradients, sums)
                torch._foreach_div_(gradients, totals.weight)
            else:
                bucket.flat.div_(totals.weight)
                copy_tensors(gradients, sums)

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        # A shared parameter under reentrant checkpointing gets its gradient in several parts.
        self.is_stale |= index in self._complete
        self._complete.add(index)
        buckets, started = self._buckets.buckets, time.perf_counter()
        while self._sent < len(buckets) and self._complete.issuperset(buckets[self._sent].indices):
            self._send_next()
        self.seconds_in_backward += time.perf_counter() - started

    def _send_next(self) -> None:
        self.first_sent_at = self.first_sent_at or time.perf_counter()
        bucket = self._buckets.buckets[self._sent]
        self._buckets.start_sum(bucket, lambda index: dense_gradient(self.parameters[index]), self.factor)
        self._sent += 1
