"""Letting the model answer."""

from typing import Any

import numpy as np
import torch

from train.tasks.chat.samples import Samples
from train.tasks.chat.template import ChatTemplate

SAMPLE_ANSWERS = 3
# With the neutral values of the rest, since transformers warns when a model's own go unused.
GREEDY = {"do_sample": False, "temperature": 1.0, "top_p": 1.0, "top_k": 50}
LONGEST_TEXT_PROMPT = 32  # in tokens


@torch.no_grad()
def answer(
    model: Any, template: ChatTemplate, prompts: list[list[int]], most_tokens: int, temperature: float = 0
) -> list[str]:
    """What the model writes after each prompt's tokens. At temperature 0 it always takes its first choice."""
    from transformers import GenerationConfig

    tokenizer, longest = template.tokenizer, max(map(len, prompts))
    stops = stop_tokens(model, template)
    tokens = torch.tensor([[stops[0]] * (longest - len(each)) + each for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts], device=model.device)
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else GREEDY
    room = context_length(model.config) - longest
    settings = GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=max(1, min(most_tokens, room)), eos_token_id=stops, pad_token_id=stops[0], **sampling
    )
    written = model.generate(input_ids=tokens, attention_mask=mask, generation_config=settings)[:, longest:].tolist()
    texts = [tokenizer.decode([token for token in each if token not in stops]) for each in written]
    return [text.strip() for text in texts]


def sample_answers(model: Any, template: ChatTemplate, samples: Samples, most_tokens: int) -> str:
    """The first few samples, each with the model's answer beside the data's."""
    prompts, expected = [], []
    for index in range(min(SAMPLE_ANSWERS, len(samples))):
        tokens, is_target = samples[index]
        start = int(is_target.argmax())
        end = start + int(np.append(is_target[start:], False).argmin())
        if start == 1:  # plain text, whose beginning is the prompt
            start = min(LONGEST_TEXT_PROMPT, end // 2)
        prompts.append(tokens[:start].tolist())
        expected.append(template.tokenizer.decode(tokens[start:end][:most_tokens].tolist(), skip_special_tokens=True))
    shown = zip(prompts, answer(model, template, prompts, most_tokens), expected, strict=True)
    return "\n\n".join(
        f"{template.tokenizer.decode(prompt).rstrip()}\n[model] {written}\n[data]  {wanted.strip()}"
        for prompt, written, wanted in shown
    )


def stop_tokens(model: Any, template: ChatTemplate) -> list[int]:
    own = model.generation_config.eos_token_id
    return sorted({*template.stop_tokens, *([own] if isinstance(own, int) else own or [])})


def context_length(config: Any) -> int:
    """Some models have no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30
