"""Open a model file. Its content decides the format, and only a config.json has files looked for beside it."""

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from cdmpp.e2e.formats.onnx_binary import read_binary
from cdmpp.e2e.formats.onnx_text import looks_like_onnx_text, read_onnx_text
from cdmpp.e2e.formats.tvm.arrays import read_without_weights
from cdmpp.errors import ModelError
from cdmpp.files.documents import Document, DocumentError
from cdmpp.files.text import decode
from cdmpp.zoo.networks.network import Network

_CONFIG = "config.json"
_HEAD = 4096
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint. Export the model to ONNX",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint. Export the model to ONNX",
    rb"\x89HDF": "an HDF5 file, such as a Keras model. Export the model to ONNX",
    rb"GGUF": "a GGUF file. Give the model's config.json, with --weight-dtype",
    rb'.{4}\x00{4}\{"': "a safetensors file, which holds only weights. Give the model's config.json or an ONNX export",
    rb".{4}ORTM": "in ONNX Runtime's own format. Give the ONNX file that it was made from",
    rb".{4}TFL3": "a TensorFlow Lite model. Convert it with tf2onnx",
    rb"\x1f\x8b": "a gzip archive. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
}


def read_model(path: str | os.PathLike[str]) -> Network:
    """A folder stands for the config.json in it."""
    label, where = os.fspath(path), Path(path).expanduser()
    try:
        where = where / _CONFIG if (where / _CONFIG).is_file() else where
        with where.open("rb") as file:
            return _read(file if file.seekable() else io.BytesIO(file.read()), label, where)
    except FileNotFoundError:
        raise ModelError(f"The model file {label} does not exist.") from None
    except OSError as error:
        raise ModelError(f"Cannot read the model {label}: {error.strerror}.") from None


def _read(file: BinaryIO, label: str, path: Path) -> Network:
    head = file.read(_HEAD)
    if not head:
        raise ModelError(f"The model file {label} is empty.")
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head, re.DOTALL):
            raise ModelError(f"{label} is not an ONNX model but {what}.")
    if re.search(rb"[\x00-\x08]", head):  # It is binary, or text in UTF-16.
        if network := _read_binary(file, head, label):
            return network
        if not (start := decode(head)) or re.search("[\x01-\x08]", start):
            raise _unknown(label)
    file.seek(0)
    return _read_text(decode(read_without_weights(file)), label, path)


def _read_binary(file: BinaryIO, head: bytes, label: str) -> Network | None:
    try:
        model = read_binary(file)
        if model.HasField("graph") and model.opset_import:
            return Network(model)
    except DecodeError:
        pass
    # Writers put the IR version first: field 1, a small number.
    if head[0] == 0x08 and head[1:2] < b"\x20":
        raise ModelError(f"The ONNX model {label} is truncated or damaged. Copy or export it again.")
    return None


def _read_text(text: str, label: str, path: Path) -> Network:
    if re.match(r"\s*\{", text):
        return _read_json(_parse_json(text, label), label, path)
    listing = _as_printed(text)
    if looks_like_onnx_text(listing):
        return Network(read_onnx_text(listing, label))
    from cdmpp.e2e.formats.tvm.relay import looks_like_relay, read_relay

    if looks_like_relay(listing) or label.lower().endswith(".relay"):
        return Network(read_relay(listing, label))
    if path.suffix.lower() == ".json":
        _parse_json(text, label)  # Its error names the line.
    raise _unknown(label)


def _as_printed(listing: str) -> str:
    """Without what copying it from a web page adds: a Markdown fence, and no-break spaces."""
    if fenced := re.match(r"\s*```.*\n", listing):
        listing = "\n" * fenced[0].count("\n") + listing[fenced.end() :].rstrip().removesuffix("```")
    return listing.replace("\xa0", " ")


def _parse_json(text: str, label: str) -> Any:
    document = Document(label, text)
    try:
        return document.json(last_key_wins=True)  # as in transformers, which will run the model
    except DocumentError as error:
        raise ModelError(document.explain(error)) from None


def _read_json(document: dict[str, Any], label: str, path: Path) -> Network:
    if "nodes" not in document:
        from cdmpp.zoo.language_models.decoder import from_config

        return from_config(document, label, _side_files(path))
    from cdmpp.e2e.formats.tvm.relax import looks_like_relax, read_relax_json

    if looks_like_relax(document):
        return Network(read_relax_json(document, label))
    raise _unknown(label)


def _side_files(config: Path) -> dict[str, dict[str, Any]]:
    """Those that describe a checkpoint's quantisation. A config of another name is not in a checkpoint's folder."""
    from cdmpp.zoo.language_models.quantisation import SIDE_FILES

    found = {}
    for path in map(config.with_name, SIDE_FILES):
        if config.name == _CONFIG and path.is_file():
            try:
                found[path.name] = _parse_json(decode(path.read_bytes()), str(path))
            except OSError as error:
                raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
            if not isinstance(found[path.name], dict):
                raise ModelError(f"{path} should describe the checkpoint's quantisation, but holds no JSON object.")
    return found


def _unknown(label: str) -> ModelError:
    return ModelError(f"{label} is not an ONNX model, Relay text, a Relax module or a language model's config.json.")
