"""Models that others exported."""

from pathlib import Path

import onnx
import pytest

import cdmpp
from helpers import SHARED, needs_shared, shared_rows

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


@needs_shared
@pytest.mark.parametrize("row", shared_rows("data/models/macs.csv"), ids=lambda row: row["file"])
def test_every_graph_has_its_macs_and_no_fallback(row):
    dims = {"seq": int(row["seq"])} if row["seq"] else {}
    result = cdmpp.estimate(SHARED / "data/models/graphs" / row["file"], "a100", batch=int(row["batch"]), dims=dims)
    assert (result.macs, result.fallback_share) == (int(row["macs"]), 0)


def download(repository, file):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, file)
    except Exception as error:  # the client raises many kinds
        pytest.skip(f"cannot download the model: {error}")


@pytest.mark.parametrize(
    ("repository", "file", "dim"),
    [
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "phonemes"),
        ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx", "sequence_length"),
    ],
)
def test_speech_models_name_their_one_size_and_guess_their_length(repository, file, dim):
    path = download(repository, file)
    with pytest.raises(cdmpp.Error, match=f"Add --dim {dim}=N.$"):
        cdmpp.estimate(path, "a100")
    guessed = cdmpp.estimate(path, "a100", dims={dim: 12})
    (message,) = (warning.message for warning in guessed.warnings if "only guesses" in warning.message)
    frames = message.split("--dim ")[1].removesuffix("=N.")
    assert guessed.fallback_share < 0.01
    assert cdmpp.estimate(path, "a100", dims={dim: 12, frames: 100}).macs < guessed.macs / 5


def test_quantised_minilm_from_hugging_face():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    result = cdmpp.estimate(path, "a100", dims={"sequence_length": 128}, strict=True)
    assert result.macs == 6 * 128 * (12 * 384**2 + 2 * 128 * 384)
    assert [kernel.dtype for kernel in result.kernels if kernel.kind == "matmul"] == ["int8"] * 6 * 4


def test_minilm_from_hugging_face():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    result = cdmpp.estimate(path, "a100", dims={"sequence_length": 128})
    assert (result.macs, result.fallback_share) == (6 * 128 * (12 * 384**2 + 2 * 128 * 384), 0)
    # Seven for each layer, the embeddings and the mask.
    assert len(result.kernels) == 6 * 7 + 2


@needs_shared
@pytest.mark.parametrize("row", shared_rows("models/onnx/cases.csv"), ids=lambda row: row["name"])
def test_graphs_that_loaders_get_wrong(cli_json, row):
    path = SHARED / f"models/onnx/{row['name']}.onnxtxt"
    result = cli_json("estimate", path, "--device", "a100", *row["args"].split())
    assert (result["macs"], result["fallback_share"]) == (int(row["macs"]), 0)


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_the_onnx_packages_own_models(path):
    result = cdmpp.estimate(path, "a100", strict=True)
    assert result.macs > 10**8 and len(result.inputs) == 1
