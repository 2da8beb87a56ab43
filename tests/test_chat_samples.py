"""task=chat: which tokens the loss is taken on, and that loss."""

from itertools import groupby

import numpy as np
import pytest
import torch

import rdzv
from tests.workload.chats import ONE_PROCESS, chat, smollm_tokenizer, tiny_model, tokenizer_with
from train.hardware.devices import Hardware
from train.tasks.chat import loss
from train.tasks.chat.attention import repeat_grouped_heads
from train.tasks.chat.conversations import Conversation
from train.tasks.chat.model import Tuning, add_lora
from train.tasks.chat.precision import compute_in
from train.tasks.chat.samples import Sample, collate, tokenize
from train.tasks.chat.template import ChatTemplate

pytestmark = ONE_PROCESS

TALK = chat("assistant?", "a", "Say a.", "<b>café</b>", system="Be brief.")
END = "<|im_end|>"


def template_of(content="message.content", before="", after="", opening=""):
    turn = "<|im_start|>{{ message.role }}\n{{ " + content + " }}<|im_end|>\n"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% else %}" + after + "{% endif %}"
    return before + "{% for message in messages %}" + turn + "{% endfor %}" + prompt


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
THINKS_LAST = "('<think></think>' if loop.last and message.role == 'assistant' else '') + message.content"
IN_ONE_SAMPLE = [[f"a{END}", f"<b>café</b>{END}"]]
TEMPLATES = {
    "refuses a system prompt": (template_of(before=NO_SYSTEM), IN_ONE_SAMPLE),
    "drops a system prompt": (template_of("'' if message.role == 'system' else message.content"), IN_ONE_SAMPLE),
    "closes the whole chat": (template_of(after="<|endoftext|>"), IN_ONE_SAMPLE),
    "opens a thought in its prompt": (template_of(opening="<think>"), IN_ONE_SAMPLE),
    "rewrites earlier turns": (template_of(THINKS_LAST), [[f"<think></think>{each}"] for each in IN_ONE_SAMPLE[0]]),
    "has no end of turn": (template_of().replace(END, ""), [[each] for each in IN_ONE_SAMPLE[0]]),
    "is missing": (None, [[f" a{END}", f" <b>café</b>{END}"]]),
}


def samples_of(tokenizer, *rows, max_length=1024):
    return tokenize(rows, ChatTemplate(tokenizer), max_length, "Training")


def targets_in(sample):
    runs = groupby(zip(*sample, strict=True), key=lambda pair: pair[1])
    return [smollm_tokenizer().decode([token for token, _ in run]) for is_target, run in runs if is_target]


def test_the_tokens_are_the_models_own_and_only_answers_and_their_ends_are_targets():
    tokenizer = smollm_tokenizer()
    talk, text = samples_of(tokenizer, Conversation("line 1", TALK), Conversation("line 2", text="Just some words"))
    assert talk.tokens.tolist() == tokenizer.apply_chat_template(TALK).input_ids[:-1]  # a line break follows
    assert [targets_in(talk), targets_in(text)] == [*IN_ONE_SAMPLE, [f" some words{END}"]]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_each_answer_is_a_target_once_with_a_template_that(kind):
    template, expected = TEMPLATES[kind]
    samples = samples_of(tokenizer_with(template), Conversation("line 1", TALK))
    assert list(map(targets_in, samples)) == expected
    assert all("Be brief." in smollm_tokenizer().decode(each.tokens) for each in samples)


def test_a_template_that_writes_the_date_gives_the_same_data_every_day():
    template = ChatTemplate(tokenizer_with(template_of(before='{{ strftime_now("%d %b %Y") }}')))
    assert template.prompt(chat("Hi")).startswith("26 Jul 2024")


def test_a_row_that_the_template_refuses_is_named():
    strict = "{% if messages | length > 3 %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    with pytest.raises(rdzv.RdzvError, match="refuses the row at line 7: Roles must alternate"):
        samples_of(tokenizer_with(template_of(before=strict)), Conversation("line 7", TALK))


def test_truncation_is_counted_and_a_cut_answer_does_not_learn_to_end(capsys):
    chats = [chat("Hi", "Yes"), chat("Hi", "go " * 99), chat("go " * 99, "Yes"), chat("go " * 99, "No")]
    rows = [Conversation(f"line {number}", each) for number, each in enumerate(chats, 1)]
    _, cut = samples_of(smollm_tokenizer(), *rows, max_length=40)
    assert (len(cut.tokens), END in targets_in(cut)[0]) == (40, False)
    said = capsys.readouterr().err
    assert "Truncated at task.max_length=40: 1. The first is at line 2." in said
    assert "no answer starts within task.max_length=40: 2. The first is at line 3." in said


def random_samples():
    draw = np.random.RandomState(0)
    return [Sample(draw.randint(3, 300, size, np.int32), np.arange(size) % 5 > 1) for size in (9, 23, 4)]


def own_loss(model, samples):
    """Each sample alone, through the model's own loss."""
    total = 0
    for tokens, is_target in samples:
        tokens = torch.from_numpy(tokens).long()[None]
        total += model(tokens, labels=tokens.where(torch.from_numpy(is_target), -100)).loss * is_target.sum()
    return total / sum(each.is_target.sum() for each in samples)


def with_gradient(value, model):
    return value, torch.autograd.grad(value, [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    ("kind", "settings", "is_chunked"),
    [
        ("llama", {}, True),
        ("gemma2", {"final_logit_softcapping": 0.2, "head_dim": 32}, True),
        ("granite", {"logits_scaling": 0.1}, False),
    ],
)
def test_a_padded_batch_in_chunks_has_the_models_own_loss_and_gradient(monkeypatch, kind, settings, is_chunked):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 7 * 300)
    model, samples = tiny_model(kind, **settings), random_samples()
    answer_loss = loss.AnswerLoss(model)
    assert answer_loss.is_chunked == is_chunked
    ours = with_gradient(answer_loss(model, collate(samples))[0], model)
    torch.testing.assert_close(ours, with_gradient(own_loss(model, samples), model))


def test_without_flash_attention_torch_gets_no_grouped_heads_and_the_loss_is_the_same(monkeypatch):
    from transformers import AttentionInterface

    model, samples, heads = tiny_model(num_key_value_heads=1), random_samples(), []
    expected, attend = own_loss(model, samples), torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, *rest, **options):
        heads.append(key.shape[1])
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    repeat_grouped_heads()
    torch.testing.assert_close(own_loss(model, samples), expected)
    model(torch.tensor([[0, 5]]), attention_mask=torch.tensor([[0, 1]]))
    assert set(heads) == {2}


EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gpt2", {}), ("qwen3_moe", EXPERTS)])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp16", 1e-3), ("bf16", 1e-2)])
def test_a_bf16_base_keeps_its_type_in_every_precision(kind, settings, precision, error):
    tuning = Tuning(lora_rank=4, lora_alpha=8, quantize=None)
    model, samples = add_lora(tiny_model(kind, **settings).bfloat16(), tuning).eval(), random_samples()
    types = {name: each.dtype for name, each in model.state_dict().items()}
    wide = add_lora(tiny_model(kind, **settings).bfloat16(), tuning).float().eval()
    compute_in(precision, model)
    with Hardware(torch.device("cpu"), precision, 0).autocast():
        value, _ = loss.AnswerLoss(model)(model, collate(samples))
    expected = with_gradient(own_loss(wide, samples), wide)
    torch.testing.assert_close(with_gradient(value, model), expected, atol=error, rtol=error)
    assert {name: each.dtype for name, each in model.state_dict().items()} == types
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
