import io
import subprocess
import sys

import pytest

from cdmpp.files.text import decode, decode_lines

FORMS = ["{}", "t4,0.5{}\n", "gpu;{}/h\nt4;0,53\n", 'model = "{}.onnx"\n', "# coding: latin-1\n" + "a=1\n" * 900 + "{}"]
ANY = ["é", "€", "显卡", "Ж", "\U0001f600", "\u200b", "\xa0", "Ã©", "\x1b[0m"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *((encoding, ANY) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("cp1252", ["é", "€", "ü", "£", "“a”"]),
        *((encoding, ["a", "é", "£"]) for encoding in ("utf-16-le", "utf-16-be")),
    ],
)
def test_short_and_long_files_decode_exactly(encoding, words):
    texts = [form.format(word) + end for form in FORMS for word in words for end in ("", " ", "\n")]
    assert [decode(text.replace("\n", "\r\n").encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize(("comment", "encoding"), [("メモ、", "shift-jis"), ("ťŹ", "cp1250"), ("Ѓ", "cp1251")])
def test_a_comment_in_another_code_page_spoils_nothing_else(comment, encoding):
    assert decode(f"# {comment}\na = 1".encode(encoding)).split("\n")[1] == "a = 1"


def test_an_empty_file_is_empty_text():
    assert [decode(data) for data in (b"", b"\xef\xbb\xbf", b"\xff\xfe")] == [""] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_log_that_is_cut_off_keeps_its_whole_lines(encoding):
    data = "[1]\r\n[2]\r\n# café".encode(encoding)[:-1]
    assert list(decode_lines(io.BufferedReader(io.BytesIO(data))))[:-1] == ["[1]\n", "[2]\n"]


def test_shipped_specs_need_no_detection():
    script = "import sys, cdmpp.zoo.catalogue as c; c.catalogue(); sys.exit('charset_normalizer' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_mark_of_utf_8_before_windows_1252_is_no_text():
    assert decode(b"\xef\xbb\xbf# caf\xe9") == "# caf\xe9"
