import json
import re

import pytest

import cdmpp
from cdmpp.files.documents import Document, DocumentError
from cdmpp.zoo.lookup import find_device
from helpers import ROOT

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIG = json.dumps({"model_type": "llama", **SIZES, "vocab_size": 100}, indent=1)


@pytest.mark.parametrize(
    ("syntax", "text", "message"),
    [
        ("toml", "a = 1\nb =\xa02\n", r"line 2: it is not valid TOML: Invalid value at '\\xa02'"),
        ("toml", "a = 1\nb = [1,\n\n", "line 2: it is not valid TOML: .* at the end of the line"),
        ("toml", "a = 1\n<<<<<<< HEAD\n", "line 2: it has an unresolved merge conflict"),
        ("toml", "a = " + "9" * 5000, "a number that is too long"),
        ("toml", "a = " + "[" * 5000, "nests too deeply"),
        ("json", '{\n"a": 1,\n}', "line [23]: it is not valid JSON"),
        ("json", '{\n"a": 1,5\n}', "line 2: it is not valid JSON: .* at '5'"),
        ("json", '{\n"a": "b', "line 2: it is not valid JSON: Unterminated string starting at '\"b'"),
        ("json", '{\n"a": 1,\n"a": 2}', "line 2: 'a' is given twice"),
        ("json", "", "line 1: it is not valid JSON"),
    ],
    ids=range(10),
)
def test_an_error_names_its_line(syntax, text, message):
    document = Document("file", text)
    with pytest.raises(DocumentError) as caught:
        getattr(document, syntax)()
    assert re.search(message, document.explain(caught.value))


def estimate(folder, text, encoding="utf-8"):
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    return cdmpp.estimate(folder, "t4", output_tokens=1)


def test_a_models_config_reads_the_same_however_it_was_saved(tmp_path):
    clean, noted = estimate(tmp_path, CONFIG), CONFIG.replace("{", '{"note": "café",')
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"):
        assert estimate(tmp_path, noted, encoding) == clean
    assert estimate(tmp_path, CONFIG.replace("{", '{"note": "Модель",'), "utf-16") == clean
    assert estimate(tmp_path, CONFIG.replace("llama", "Llama ")) == clean
    assert estimate(tmp_path, CONFIG.replace("{", '{"num_hidden_layers": 9,')) == clean


@pytest.mark.parametrize(
    ("text", "line"),
    [(f"// mine\n{CONFIG}", 1), (f"```json\n{CONFIG}\n```", 1), (CONFIG.replace("64,", "64, // wider"), 3)],
    ids=range(3),
)
def test_a_models_config_is_not_repaired(tmp_path, text, line):
    with pytest.raises(cdmpp.Error, match=f"line {line}: it is not valid JSON"):
        estimate(tmp_path, text)


def test_a_file_beside_a_models_config_is_not_repaired(tmp_path):
    (tmp_path / "quantize_config.json").write_text("{\nbits: 4}")
    with pytest.raises(cdmpp.Error, match=r"quantize_config.json, line 2: it is not valid JSON"):
        estimate(tmp_path, CONFIG)


def test_a_calibrated_device_names_the_line_of_its_error(tmp_path):
    text = (ROOT / "tests/stored/0.1/my-jetson/device.json").read_text()
    (tmp_path / "device.json").write_text(text.replace('"spec"', "spec"))
    with pytest.raises(cdmpp.Error, match=r"device.json, line 3: it is not valid JSON"):
        find_device(tmp_path)
