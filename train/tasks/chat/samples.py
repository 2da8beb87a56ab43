"""Conversations as tokens, and micro-batches of them."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import rdzv
from train.tasks.chat.conversations import Conversation
from train.tasks.chat.template import ChatTemplate

VALIDATION_FRACTION = 0.05
MOST_VALIDATION_ROWS = 200
ROWS_AT_ONCE = 256  # for the tokenizer, which spreads them over the cores


class Sample(NamedTuple):
    tokens: npt.NDArray[np.int32]
    is_target: npt.NDArray[np.bool_]  # the tokens that the loss is taken on


class Batch(NamedTuple):
    """Padded on the right, where a causal model cannot see it. Attention needs no mask, so it is faster."""

    tokens: Tensor
    positions: Tensor  # in the flattened tokens: those that a target follows
    targets: Tensor


class Samples(Dataset[Sample]):
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index]

    @property
    def lengths(self) -> list[int]:
        return [len(sample.tokens) for sample in self._samples]

    def fingerprint(self) -> str:
        hasher = hashlib.sha256()
        for tokens, is_target in self._samples:
            hasher.update(tokens.tobytes() + is_target.tobytes())
        return f"{len(self)} samples ({hasher.hexdigest()[:12]})"


def hold_out(conversations: list[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """Training and validation. Their content decides, so the copies of a row are never on both sides."""
    hashes = [hashlib.sha256(ascii(each).encode()).digest() for each in conversations]
    distinct = dict(zip(hashes, conversations, strict=True))
    count = min(max(1, round(VALIDATION_FRACTION * len(distinct))), MOST_VALIDATION_ROWS, len(distinct) - 1)
    held = {key: distinct[key] for key in sorted(distinct)[:count]}
    return [each for key, each in zip(hashes, conversations, strict=True) if key not in held], list(held.values())


def tokenize(conversations: Sequence[Conversation], template: ChatTemplate, max_length: int, purpose: str) -> Samples:
    samples, cut, left_out, longest = [], [], [], 0
    for place, (tokens, is_target) in _whole_samples(conversations, template):
        longest = max(longest, len(tokens))
        if not len(targets := np.flatnonzero(is_target[:max_length])):
            left_out.append(place)
            continue
        if len(tokens) > max_length:
            cut.append(place)
        samples.append(Sample(tokens[: targets[-1] + 1].copy(), is_target[: targets[-1] + 1].copy()))

    total, targets_in_all = sum(len(each.tokens) for each in samples), sum(each.is_target.sum() for each in samples)
    if conversations:
        rdzv.say(f"{purpose}: {len(samples):,} samples, {total:,} tokens, {targets_in_all:,} of them in the loss.")
    limit = f"task.max_length={max_length}"
    if cut:
        rdzv.say(f"  Truncated at {limit}: {len(cut):,}. The first is at {cut[0]}. The longest has {longest:,} tokens.")
    if left_out:
        rdzv.say(f"  Left out, as no answer starts within {limit}: {len(left_out):,}. The first is at {left_out[0]}.")
    return Samples(samples)


def _whole_samples(conversations: Sequence[Conversation], template: ChatTemplate) -> Iterator[tuple[str, Sample]]:
    for first in range(0, len(conversations), ROWS_AT_ONCE):
        rows = conversations[first : first + ROWS_AT_ONCE]
        passages = [(row.place, passage) for row in rows for passage in template.passages(row)]
        texts = [passage.text for _, passage in passages]
        encoded = template.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for (place, passage), tokens, offsets in zip(passages, encoded.input_ids, encoded.offset_mapping, strict=True):
            starts, ends = np.array(offsets).T
            is_target = np.any([(ends > start) & (starts < end) for start, end in passage.answers], axis=0)
            is_target[0] = False  # nothing comes before it
            yield place, Sample(np.array(tokens, np.int32), is_target)


def collate(samples: list[Sample]) -> Batch:
    tokens = pad_sequence([torch.from_numpy(each.tokens).long() for each in samples], batch_first=True)
    is_target = pad_sequence([torch.from_numpy(each.is_target) for each in samples], batch_first=True)[:, 1:]
    return Batch(tokens[:, :-1].contiguous(), is_target.flatten().nonzero()[:, 0], tokens[:, 1:][is_target])
