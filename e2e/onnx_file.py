"""Open an ONNX model. External weights are never looked for."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from cdmpp.errors import ModelError

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint. Export the model to ONNX",
    b"\x80\x02": "a Python pickle, such as a PyTorch checkpoint. Export the model to ONNX",
    b"\x89HDF": "an HDF5 file, such as a Keras model. Export the model to ONNX",
    b"GGUF": "a GGUF file. Export the model to ONNX",
    b"\x1f\x8b": "a gzip archive. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
}


def read_onnx(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        data = Path(path).expanduser().read_bytes()
    except FileNotFoundError:
        raise ModelError(f"The model file {path} does not exist.") from None
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.") from None
    if not data:
        raise ModelError(f"The model file {path} is empty.")
    try:
        model = onnx.ModelProto.FromString(data)
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise ModelError(f"{path} is not an ONNX model but {what}.")
    # Writers put the IR version first: field 1, a small number.
    if data[0] == 0x08 and data[1:2] < b"\x20":
        raise ModelError(f"The ONNX model {path} is truncated or damaged. Copy or export it again.")
    raise ModelError(f"{path} is not an ONNX model.")
