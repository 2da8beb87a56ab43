"""A conversation as the text that the model reads, and the parts of it that the model is to write.

An answer is what the chat template adds to the prompt for it, up to the token that ends the turn. So a template needs
no generation marks.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any

import rdzv
from train.tasks.chat.conversations import Conversation, Message

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Some templates write today's date, which would change a run's data overnight. This is the one that Llama 3.1 writes.
FIXED_DATE = datetime(2024, 7, 26)
TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
MARK = "\u2042"  # a content that no template writes itself


@dataclass(frozen=True)
class Passage:
    text: str
    answers: list[tuple[int, int]]  # the start and end of each, in characters


class TemplateRefusal(Exception):
    pass


class ChatTemplate:
    """Gives a tokenizer that has no template a plain one, which an export then keeps."""

    def __init__(self, tokenizer: Any) -> None:
        if not (tokenizer.is_fast and tokenizer.eos_token):
            raise rdzv.RdzvError(
                f"The tokenizer of {tokenizer.name_or_path} needs a tokenizer.json and an end-of-text token. "
                "Choose another task.model."
            )
        self.tokenizer = tokenizer
        adds_bos = tokenizer.bos_token and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        self._bos: str = tokenizer.bos_token if adds_bos else ""
        self.is_plain = not tokenizer.chat_template
        if self.is_plain:
            tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE
        question = {"role": "user", "content": "Hello"}
        try:
            self._takes_system = MARK in self._apply([{"role": "system", "content": MARK}, question])
        except TemplateRefusal:
            self._takes_system = False
        try:
            _, found, self._closing = self._apply([question, {"role": "assistant", "content": MARK}]).rpartition(MARK)
            if not found:
                raise TemplateRefusal("it leaves the answer out")
        except TemplateRefusal as refusal:
            raise rdzv.RdzvError(
                f"The chat template of {tokenizer.name_or_path} fails on a question and an answer: {refusal}. "
                "Choose another task.model."
            ) from refusal
        self._turn_ending, end_of_turn = self._find_end_of_turn()
        self.stop_tokens: list[int] = sorted({end_of_turn, tokenizer.eos_token_id})

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The text that the next answer follows."""
        return self._render(messages, tools, add_generation_prompt=True)

    def passages(self, conversation: Conversation) -> list[Passage]:
        """One, unless the template rewrites earlier turns. Each answer follows the text that it would in a chat."""
        if conversation.text:
            text = f"{self._bos}{conversation.text.removeprefix(self._bos)}"
            text = text.removesuffix(self.tokenizer.eos_token) + self.tokenizer.eos_token
            return [Passage(text, [(0, len(text))])]
        passages: list[Passage] = []
        for index in reversed(conversation.answers):
            try:
                text, start = self._through_answer(conversation.messages[: index + 1], conversation.tools)
            except TemplateRefusal as refusal:
                raise rdzv.RdzvError(
                    f"The model's chat template refuses the row at {conversation.place}: {refusal}. Fix or remove it."
                ) from refusal
            if not (passages and passages[0].text.startswith(text)):
                passages.insert(0, Passage(text, []))
            passages[0].answers.insert(0, (start, len(text)))
        return passages

    def _through_answer(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, int]:
        """The text up to the end of the last message's turn, and where the model's part of that turn starts."""
        prompt, text = self.prompt(messages[:-1], tools), self._render(messages, tools)
        if not text.startswith(prompt):  # such as a prompt that opens a thought which the answer lacks
            marked = self._render([*messages[:-1], {"role": "assistant", "content": MARK}], tools)
            prompt = commonprefix([text, marked])  # noqa: RUF071
        if text.endswith(self._closing):
            return text.removesuffix(self._closing) + self._turn_ending, len(prompt)
        return text.rstrip(), len(prompt)  # a call of a tool may end in another token

    def _find_end_of_turn(self) -> tuple[str, int]:
        """What follows an answer, up to its first special token. A template that has none gets the end of text."""
        encoded = self.tokenizer(self._closing, add_special_tokens=False, return_offsets_mapping=True)
        added = self.tokenizer.added_tokens_decoder
        for token, (_, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            if token in added and added[token].content.strip():
                return self._closing[:end].rstrip(), token
        return self.tokenizer.eos_token, self.tokenizer.eos_token_id

    def _render(self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool = False) -> str:
        if messages[0]["role"] == "system" and not self._takes_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._apply(messages, tools=tools, add_generation_prompt=add_generation_prompt)

    def _apply(self, messages: list[Message], **options: Any) -> str:
        try:
            source = self.tokenizer.get_chat_template(tools=options.get("tools"))
            source = TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call["format"])), source)
            return str(self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options))
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(str(error).rstrip(".")) from error
