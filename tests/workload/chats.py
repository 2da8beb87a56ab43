"""Tiny random language models with SmolLM2's real tokenizer, and conversations for them."""

import copy
import json
from functools import cache

import pytest
import torch

import rdzv
from tests.harness import tools
from train.tasks.chat import Chat
from train.tasks.pretrained import find_pretrained

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
# One process imports transformers for all of these tests.
ONE_PROCESS = [pytest.mark.slow, pytest.mark.xdist_group("transformers")]


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def sums(count):
    """Of unequal lengths, and every third with a second turn."""
    more = [[], [], ["Sure?", "Yes."]]
    return [chat(f"{n} + {n}?", f"{2 * n}" + " really" * (n % 4), *more[n % 3], system="Add.") for n in range(count)]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


@cache
def smollm():
    try:
        with tools.lock("smollm"):
            return find_pretrained(SMOLLM).folder
    except rdzv.RdzvError as error:
        tools.missing(f"{SMOLLM}: {error}")


@cache
def smollm_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm())


def tokenizer_with(template):
    tokenizer = copy.copy(smollm_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(kind="llama", vocabulary=300, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = SIZES | {"num_key_value_heads": 2, "vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | {"pad_token_id": 0} | settings))


def save_tiny_llama(folder):
    """In bf16, with biases, and with the template and the first 1,000 tokens of SmolLM2: the rest only cost time."""
    whole = smollm_tokenizer()
    vocabulary = {token: index for token, index in whole.get_vocab().items() if index < 1000}
    merges = json.loads(whole.backend_tokenizer.to_str())["model"]["merges"]
    kept = [tuple(pair) for pair in merges if {*pair, "".join(pair)} <= vocabulary.keys()]
    special = {"eos_token": whole.eos_token, "extra_special_tokens": ["<|im_start|>"]}
    type(whole)(vocab=vocabulary, merges=kept, chat_template=whole.chat_template, **special).save_pretrained(folder)
    model = tiny_model(vocabulary=1000, attention_bias=True, tie_word_embeddings=True, initializer_range=0.2)
    model.bfloat16().save_pretrained(folder)
    return folder


def make_task(model, path, **changes):
    settings = {"validation_path": None, "max_length": 1024, "lora_rank": 4, "lora_alpha": 8, "quantize": None}
    return Chat(str(model), str(path), **settings | {"gradient_checkpointing": True, "sample_tokens": 0} | changes)
