"""Guessing the encoding of a file that a person saved."""

import pytest

import rdzv

TEXTS = {
    "empty": "",
    "one accent": "é\n",
    "a euro sign": "€\n",
    "a setting": "seed: Zoë\n",
    "curly quotes": "pc folder=“my rdzv”\n",
    "a table": "size,city\n" + "1.5,Zürich\n2,Bern\n" * 12,
    "one late accent": "plain " * 99_999 + "ß\n",
    "a terminal's colours": "\x1b[31mred\x1b[0m\n" * 20,
    "colours and an accent": "\x1b[31mé\x1b[0m\n" * 20,
    "names another encoding": "# -*- coding: latin-1 -*-\nx = 'é'\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_the_same_in_each_encoding(tmp_path, name, encoding):
    (path := tmp_path / "file").write_bytes(TEXTS[name].encode(encoding))
    assert rdzv.read_text(path) == TEXTS[name]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_byte_order_and_line_endings_make_no_difference(tmp_path, encoding, newline):
    (path := tmp_path / "file").write_bytes(("\ufeff" + TEXTS["a table"].replace("\n", newline)).encode(encoding))
    assert rdzv.read_text(str(path)) == TEXTS["a table"]


def test_data_may_lack_a_bom_and_a_binary_file_has_no_encoding():
    for encoding in ("utf_16_le", "utf_16_be"):
        assert rdzv.guess_encoding(TEXTS["a table"].encode(encoding)) == encoding
    assert rdzv.guess_encoding(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1") is None
