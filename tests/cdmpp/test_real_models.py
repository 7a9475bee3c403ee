"""Models that others exported."""

import pytest

import cdmpp
from helpers import SHARED, needs_shared, shared_rows


@needs_shared
@pytest.mark.parametrize("row", shared_rows("data/models/macs.csv"), ids=lambda row: row["file"])
def test_every_graph_has_its_macs_and_no_fallback(row):
    dims = {"seq": int(row["seq"])} if row["seq"] else {}
    result = cdmpp.estimate(SHARED / "data/models/graphs" / row["file"], "a100", batch=int(row["batch"]), dims=dims)
    assert (result.macs, result.fallback_share) == (int(row["macs"]), 0)


def test_minilm_from_hugging_face():
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:  # the client raises many kinds
        pytest.skip(f"cannot download the model: {error}")
    result = cdmpp.estimate(path, "a100", dims={"sequence_length": 128})
    assert (result.macs, result.fallback_share) == (6 * 128 * (12 * 384**2 + 2 * 128 * 384), 0)
    # Seven for each layer, the embeddings and the mask.
    assert len(result.kernels) == 6 * 7 + 2
