"""task=chat: data files as people save them."""

import csv
import io
import json
import unicodedata

import duckdb
import pytest

import rdzv
from tests.workload.chats import chat
from train.tasks.chat.conversations import Conversation, read_conversations
from train.tasks.chat.samples import hold_out

PAIRS = [("Où est le café?", 'Say "here",\nthen go; now.'), ("Two and two?", "4")]
CHATS = [chat(*pair) for pair in PAIRS]
ROWS = {
    "messages": [{"messages": each} for each in CHATS],
    "ShareGPT": [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS],
    "Alpaca": [{"instruction": q, "input": "", "output": a, "text": "all of it"} for q, a in PAIRS],
    "completion": [{"prompt": q, "completion": a} for q, a in PAIRS],
    "question": [{"Question ": q, "Answer": a, "id": 7} for q, a in PAIRS],
}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=","):
    cells = [[json.dumps(each) if isinstance(each, list) else each for each in row.values()] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([rows[0], *cells])
    return text.getvalue()


def read(tmp_path, content, name="data.jsonl"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_conversations(path)


def messages(conversations):
    return [each.messages for each in conversations]


@pytest.mark.parametrize("form", ROWS)
def test_every_form_reads_the_same_from_every_format(tmp_path, form):
    rows = ROWS[form]
    for name, text in {"a.jsonl": jsonl(rows), "a.json": json.dumps(rows, indent=2), "a.csv": table(rows)}.items():
        assert messages(read(tmp_path, text, name)) == CHATS, name
    duckdb.read_json(str(tmp_path / "a.jsonl")).write_parquet(str(tmp_path / "a.parquet"))
    (tmp_path / "a.parquet").rename(tmp_path / "a [1].parquet")
    assert messages(read_conversations(tmp_path / "a [1].parquet")) == CHATS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_endings_change_nothing(tmp_path, encoding):
    for name, text in {"a.jsonl": jsonl(ROWS["messages"]), "a.csv": table(ROWS["completion"])}.items():
        assert messages(read(tmp_path, f"\n{text}\n \n".replace("\n", "\r\n").encode(encoding), name)) == CHATS


AS_SAVED = {
    "semicolons under a title": ("a.csv", "sep=;\nMy data;\n;\n" + table(ROWS["completion"], ";")),
    "tabs": ("a.txt", table(ROWS["Alpaca"], "\t")),
    "decomposed accents": ("a.jsonl", unicodedata.normalize("NFD", jsonl(ROWS["messages"]))),
    "a list named .jsonl": ("a.jsonl", json.dumps(ROWS["messages"])),
    "indented objects with commas": ("a.json", "".join(json.dumps(row, indent=1) + ",\n" for row in ROWS["Alpaca"])),
    "bare lists of messages": ("a.jsonl", jsonl(CHATS)),
    "a number for a text": ("a.jsonl", jsonl(ROWS["completion"]).replace('"4"', "4")),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_other_ways_to_save_it_change_nothing(tmp_path, form):
    name, text = AS_SAVED[form]
    assert messages(read(tmp_path, text, name)) == CHATS


def test_context_system_prompts_history_and_plain_text_are_kept(tmp_path):
    rows = [
        {"instruction": "Add", "input": "1 1", "output": "2", "system": "Be brief", "history": [["Hi", "Hello"]]},
        {"prompt": chat("Hi", "Hello", "Add"), "completion": [{"role": "assistant", "content": [{"text": "2"}]}]},
        {"text": "Just words"},
    ]
    alpaca, completion, plain = read(tmp_path, jsonl(rows))
    assert (alpaca.messages, alpaca.answers) == (chat("Hi", "Hello", "Add\n\n1 1", "2", system="Be brief"), [2, 4])
    assert (completion.answers, completion.messages[3]["content"], plain.text) == ([3], "2", "Just words")


def test_every_part_of_a_prompt_is_kept_and_an_unused_column_is_named(tmp_path, capsys):
    row = {"instruction": "Be a doctor", "question": "Flu?", "context": "Winter", "answer": "Yes", "system": "Hi"}
    (found,) = read(tmp_path, jsonl([row | {"note": ""}]))
    assert found.messages == chat("Be a doctor\n\nFlu?\n\nWinter", "Yes", system="Hi")
    assert "Warning" not in capsys.readouterr().err
    read(tmp_path, jsonl([row | {"inptu": "a", "text": "b"}, {"text": "c", "label": 1}]))
    assert "are not used: inptu, label, text." in capsys.readouterr().err


BAD_ROWS = {
    '{"prompt": {"0": "a"}, "completion": {"0": "b"}}': "one row on each line",
    '{"data": [{"prompt": "a", "completion": "b"}]}': "one row on each line",
    '{"prompt": "a", "completion": "b"': "not valid JSON",
    "{'prompt': 'a'}": "double quotes",
    '"words"': "not an object",
    '{"query": "a", "reply": "b"}': "has values for query, reply",
    '{"prompt": "a", "completion": null}': "has values for prompt",
    '{"prompt": "a", "completion": NaN}': "NaN as its completion",
    '{"prompt": "a\\ud83d", "completion": "b"}': "half of a character",
    '{"messages": "hello"}': "not a JSON list",
    '{"messages": [{"role": "robot", "content": "a"}]}': 'the role "robot" in message 1',
    '{"messages": [{"role": "user"}]}': "null as its content of message 1",
    '{"messages": [{"role": "user", "content": "a"}]}': "no message of the assistant",
}


@pytest.mark.parametrize("row", BAD_ROWS)
def test_a_bad_row_is_named_by_its_line(tmp_path, row):
    good = jsonl(ROWS["messages"])
    for text in (f"{good}\n{row}\n{good}", f"[\n{good}{row}\n]".replace("}\n", "},\n")):
        with pytest.raises(rdzv.RdzvError, match=rf"row at line 4 .*data.jsonl .*{BAD_ROWS[row]}"):
            read(tmp_path, text)


BAD_FILES = {
    'prompt,completion\n"two\nlines",b\nc,d,e\n': "line 4 .* 3 values, and the header has 2",
    'prompt,completion\na,b\n"open,d\ne,f\n': "line 3 .* stray double quote",
    "a,b\nc,d\n": "needs a header such as",
    '[{"text": "a"}': r"does not end with \]",
    "\n": "no row with an answer",
    "PAR1 cut short": "Copy it again",
    "PK\x03\x04\0\0\0\1\0": "is not JSONL, JSON, CSV or Parquet",
}


@pytest.mark.parametrize("text", BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_explained(tmp_path, text):
    with pytest.raises(rdzv.RdzvError, match=BAD_FILES[text]):
        read(tmp_path, text, "data.csv")


def test_empty_answers_are_left_out_and_counted(tmp_path, capsys):
    assert len(read(tmp_path, "prompt,completion\na,b\nc,\nd, \n", "data.csv")) == 1
    assert "empty: 2. The first is at line 3 of" in capsys.readouterr().err


def test_the_held_out_rows_follow_from_the_content_and_have_no_copy_in_training():
    rows = [Conversation(f"line {n}", chat(f"{n % 100}", "a")) for n in range(300)]
    training, validation = hold_out(rows)
    assert (len(training), len(validation)) == (285, 5)
    assert not any(each in messages(training) for each in messages(validation))
    assert messages(hold_out(rows[::-1])[1]) == messages(validation)
    assert hold_out(rows[:1]) == (rows[:1], [])
