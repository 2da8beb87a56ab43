"""What a row means: `messages`, ShareGPT, Alpaca, prompt and completion, or plain text."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rdzv
from train.tasks.chat.files import Row, column_name, read_rows

Message = dict[str, Any]

# Of each list, a row's first column counts. A prompt is followed by the other prompts and contexts.
MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input")
ANSWERS = ("output", "completion", "response", "answer")
CONTEXTS = ("context",)
SYSTEM_PROMPTS = ("system", "system_prompt")
KNOWN_COLUMNS = {*MESSAGES, *PROMPTS, *ANSWERS, "text"}
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
}
PASSED_TO_TEMPLATE = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")
ONE_ROW_A_LINE = 'Save one row on each line, as pandas does with to_json(orient="records", lines=True)'
FORMS = "messages; conversations (ShareGPT); instruction and output (Alpaca); prompt and completion; or text"


@dataclass(frozen=True)
class Conversation:
    place: str = field(repr=False)
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str = ""  # plain text, in place of messages
    unused_columns: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to learn."""
        return [index for index, message in enumerate(self.messages) if _is_answer(message)]


class BadRow(Exception):
    """Its text goes on from "The row at line 3"."""


def read_conversations(path: Path) -> list[Conversation]:
    conversations, empty = [], []
    for row in read_rows(path, KNOWN_COLUMNS):
        try:
            conversation = _conversation(row)
        except BadRow as problem:
            raise rdzv.RdzvError(f"The row at {row.place} {problem}.") from None
        if conversation.answers or conversation.text.strip():
            conversations.append(conversation)
        else:
            empty.append(row.place)
    if not conversations:
        raise rdzv.RdzvError(f"{path} has no row with an answer or a text to learn. A row needs: {FORMS}.")
    if unused := sorted({name for each in conversations for name in each.unused_columns}):
        rdzv.say(f"Warning: these columns of {path} are not used: {', '.join(unused)[:200]}. A row needs: {FORMS}.")
    if empty:
        rdzv.say(f"Rows left out, as their answer or text is empty: {len(empty)}. The first is at {empty[0]}.")
    return conversations


def _is_answer(message: Message) -> bool:
    has_content = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and bool(has_content) and message.get("weight") != 0


def _conversation(row: Row) -> Conversation:
    value = {"messages": row.value} if isinstance(row.value, list) else row.value
    if not isinstance(value, dict):
        raise BadRow(f"is {_shown(value)}, and not an object. A row needs: {FORMS}")
    columns = {column_name(name): cell for name, cell in value.items() if cell is not None}

    used: set[str | None] = set()

    def first(names: tuple[str, ...]) -> str | None:
        name = next((name for name in names if name in columns and name not in used), None)
        used.add(name)
        return name

    def unused() -> frozenset[str]:
        return frozenset(name for name, cell in columns.items() if name not in used and cell != "")

    if name := first(MESSAGES):
        messages = _messages(_list(columns[name], name))
    elif columns.keys() & PROMPTS and (answer := first(ANSWERS)) and (prompt := first(PROMPTS)):
        if isinstance(columns[prompt], dict):
            raise BadRow(f"has a whole column as its {prompt}. {ONE_ROW_A_LINE}")
        messages = _turns(columns[prompt], "user", prompt)
        while context := first((*PROMPTS, *CONTEXTS)):
            if (text := _text(columns[context], context)).strip() and text != messages[-1]["content"]:
                messages[-1]["content"] += f"\n\n{text}"
        if isinstance(columns[prompt], list):  # the answers in a prompt are only its context
            messages = [message | {"weight": 0} for message in messages]
        used.add("history")
        for pair in reversed(_list(columns.get("history") or [], "history")):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise BadRow(f"has {_shown(pair)} in its history. Each entry must be [prompt, answer]")
            messages[:0] = [*_turns(pair[0], "user", "history"), *_turns(pair[1], "assistant", "history")]
        messages += _turns(columns[answer], "assistant", answer)
    elif not columns.keys() & ANSWERS and first(("text",)):
        return Conversation(row.place, text=_text(columns["text"], "text"), unused_columns=unused())
    elif columns and all(isinstance(cell, dict | list) for cell in columns.values()):
        raise BadRow(f"has whole lists under {', '.join(columns)[:200]}. A row needs: {FORMS}. {ONE_ROW_A_LINE}")
    else:
        raise BadRow(f"has values for {', '.join(columns)[:200] or 'nothing'}. A row needs: {FORMS}")

    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise BadRow("has no message of the assistant, so there is nothing to learn from it. Fix or remove it")
    if "user" not in roles:
        raise BadRow("has no message of the user. Fix or remove it")
    for greeting in messages[: roles.index("user")]:  # nothing prompts it
        greeting["weight"] = 0
    if "system" not in roles and (name := first(SYSTEM_PROMPTS)) and (text := _text(columns[name], name)).strip():
        messages.insert(0, {"role": "system", "content": text})
    used.add("tools")
    tools = _list(columns.get("tools") or [], "tools") or None
    return Conversation(row.place, messages, tools, unused_columns=unused())


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if isinstance(value, list) and value:
        return _messages(value)
    return [{"role": role, "content": _text(value, name)}]


def _messages(entries: list[Any]) -> list[Message]:
    messages = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise BadRow(f"has {_shown(entry)} as message {number}. A message needs a role and a content")
        given = {column_name(key): value for key, value in entry.items() if value is not None}
        speaker = given.get("role", given.get("from"))
        if not (role := ROLES.get(column_name(str(speaker)))):
            raise BadRow(f"has the role {_shown(speaker)} in message {number}. Use system, user, assistant or tool")
        content = given.get("content", given.get("value", "" if given.get("tool_calls") else None))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_text(part["text"], f"text in message {number}") for part in content)
        message = {"role": role, "content": _text(content, f"content of message {number}")}
        extras = {key: given[key] for key in PASSED_TO_TEMPLATE if given.get(key)}
        messages.append(message | extras | ({"weight": 0} if given.get("weight") == 0 else {}))
    return messages


def _list(value: Any, name: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except json.JSONDecodeError as error:
            problem = f"has {_shown(value)} as its {name}, which is not a JSON list: {error.msg}"
            raise BadRow(f"{problem}. Write that cell with json.dumps, or save the table as Parquet") from error
    if not isinstance(value, list):
        raise BadRow(f"has {_shown(value)} as its {name}. It must be a list")
    return value


def _text(value: Any, name: str) -> str:
    if isinstance(value, int | float) and value == value:  # pandas writes NaN for a missing text
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"has {_shown(value)} as its {name}. It must be text")
    if half := re.search(r"[\ud800-\udfff]", value):
        raise BadRow(f"has half of a character, {half[0]!a}, in its {name}. Remove that")
    return unicodedata.normalize("NFC", value.replace("\r\n", "\n"))


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text if len(text) <= 60 else f"{text[:57]}..."
