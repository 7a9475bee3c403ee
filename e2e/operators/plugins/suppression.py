"""Non-maximum suppression as plugins run it: sort the scores, suppress among the best, and gather a fixed number.

The rules give the work and the outputs' shapes. How many scores pass the threshold is data, so all are sorted.
"""

from typing import NamedTuple

from cdmpp.e2e.operators.composite import positions
from cdmpp.e2e.operators.plugins.attributes import setting
from cdmpp.e2e.operators.site import Rule, Site

_EFFICIENT_CANDIDATES = 4096  # of one image, which EfficientNMS compares with each other
_ROTATED = 5  # numbers to a box


class _Detections(NamedTuple):
    """Each is [batch, kept], and the boxes have a last axis too."""

    boxes: str
    scores: str
    classes: str
    indices: str


def _suppress(s: Site, boxes: str, scores: str, most: int, rows: int) -> str:
    """As ONNX's operator, with this many rows in its output."""
    corners = s.slice(boxes, 2, 0, 4)
    thresholds = [s.const(setting(s, name, default=0.0), "float32") for name in ("iou_threshold", "score_threshold")]
    attrs = {"most": min(most, s.shape(boxes)[1]), "centred": 0, "rotated": s.shape(boxes)[2] == _ROTATED}
    return s.primitive("NonMaxSuppression", [corners, scores, *thresholds], (rows, 3), "int64", **attrs)


def _rows(s: Site, x: str, indices: str) -> str:
    """Gather rows of `x`, which is [batch, rows, width], by `indices` of [batch, count]."""
    spread = s.op("Expand", s.op("Unsqueeze", indices, [2]), [*s.shape(indices), s.shape(x)[2]])
    return s.op("GatherElements", x, spread, axis=1)


def _detect(s: Site, boxes: str, scores: str, candidates: int, kept: int, *, by_class: bool) -> _Detections:
    """`candidates` are compared in each class, or else in each image. Boxes may be shared between classes."""
    batch, count = s.shape(scores)[:2]
    classes = s.size(scores) // (batch * count)
    boxes = s.reshape(boxes, batch, -1, s.shape(boxes)[-1])
    if s.shape(boxes)[1] not in (count, count * classes) or kept < 1:
        raise s.mismatch("its boxes do not suit its scores, or it keeps none")
    groups = classes if by_class else 1
    scores = s.transpose(s.reshape(scores, batch, -1, groups), 0, 2, 1)
    candidates = min(candidates, s.shape(scores)[2]) if candidates > 0 else s.shape(scores)[2]
    scores, order = s.ops(2, "TopK", scores, [candidates])
    # An index counts boxes and then classes.
    order = s.add(s.op("Mul", order, classes), positions(s, classes, 1, 3)) if by_class else order
    order = s.reshape(order, batch, -1)
    boxes = _rows(s, boxes, s.op("Div", order, classes) if s.shape(boxes)[1] == count else order)

    lists = batch * groups
    compared = s.reshape(boxes, lists, candidates, -1), s.reshape(scores, lists, 1, candidates)
    survivors = s.reshape(s.slice(_suppress(s, *compared, kept, lists * kept), 1, 2, 3), batch, groups, kept)
    best = s.reshape(s.op("GatherElements", scores, survivors, axis=2), batch, -1)
    survivors = s.reshape(survivors, batch, -1)
    if groups > 1:
        best, chosen = s.ops(2, "TopK", best, [kept])
        survivors = s.op("GatherElements", survivors, chosen, axis=1)
    found = s.op("GatherElements", order, survivors, axis=1)
    labels, indices = (s.cast(s.op(op, found, classes), "int32") for op in ("Mod", "Div"))
    return _Detections(_rows(s, boxes, survivors), best, labels, indices)


def _count(s: Site, found: _Detections) -> str:
    return s.op("ReduceSum", s.cast(s.op("Greater", found.scores, 0), "int32"), [1])


def _efficient_detections(s: Site, kept: int) -> _Detections:
    """With anchors as a third input, the boxes are offsets from them."""
    boxes = s.inputs[0]
    if s.input(2):
        anchors = s.op("Unsqueeze", s.inputs[2], [2]) if s.rank(2) == 3 and s.rank() == 4 else s.inputs[2]
        boxes = s.add(boxes, s.cast(anchors, s.dtype()))
    return _detect(s, boxes, s.inputs[1], _EFFICIENT_CANDIDATES, kept, by_class=False)


def _efficient(s: Site) -> list[str]:
    found = _efficient_detections(s, setting(s, "max_output_boxes", "max_total_size"))
    return [_count(s, found), *found]


def _efficient_indices(s: Site) -> str:
    """Rows of an image, a class and a box."""
    found = _efficient_detections(s, setting(s, "max_output_boxes_per_class"))
    batch, kept = s.shape(found.classes)
    images = s.op("Expand", s.cast(positions(s, batch, 0, 2), "int32"), [batch, kept])
    columns = (s.reshape(x, batch * kept, 1) for x in (images, found.classes, found.indices))
    return s.op("Concat", *columns, axis=1)


def _batched(s: Site) -> list[str]:
    found = _detect(s, s.inputs[0], s.inputs[1], setting(s, "topK"), setting(s, "keepTopK"), by_class=True)
    return [_count(s, found), found.boxes, found.scores, s.cast(found.classes, s.dtype(1))]


def _batched_with_scores(s: Site) -> list[str]:
    """MMDeploy's, which puts each score after its box."""
    found = _detect(s, s.inputs[0], s.inputs[1], setting(s, "topk"), setting(s, "keep_topk"), by_class=True)
    scores = s.cast(s.op("Unsqueeze", found.scores, [2]), s.dtype())
    return [s.op("Concat", found.boxes, scores, axis=2), found.classes, found.indices]


def _unpadded(s: Site) -> str:
    """Only the boxes that are kept, as rows like those of ONNX's operator or as indices into one list."""
    single = s.rank() == 2
    boxes = s.reshape(s.inputs[0], 1, *s.shape()) if single else s.inputs[0]
    scores = s.reshape(s.inputs[1], 1, 1, -1) if single else s.inputs[1]
    rows = _suppress(s, boxes, scores, s.shape(boxes)[1], s.tracer.guesses.count(s, 0, s.size(scores)))
    return s.reshape(s.slice(rows, 1, 2, 3), s.shape(rows)[0]) if single else rows


def _soft(s: Site) -> list[str]:
    kept = _unpadded(s)
    scored = s.op("Concat", s.inputs[0], s.reshape(s.inputs[1], -1, 1), axis=1)
    return [s.op("Gather", scored, kept), kept]


_EFFICIENT = """
    EfficientIdxNMS_TRT EfficientNMS_Explicit_TF_TRT EfficientNMS_Implicit_TF_TRT EfficientNMS_TRT EfficientNMSX_TRT
    EfficientRotatedNMS_TRT YOLO_NMS_TRT
"""
RULES: dict[str, Rule] = {
    **dict.fromkeys(_EFFICIENT.split(), _efficient),
    **dict.fromkeys(["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"], _batched),
    **dict.fromkeys(["TRTBatchedNMS", "TRTBatchedRotatedNMS"], _batched_with_scores),
    **dict.fromkeys(["nms", "NMSRotated", "NonMaxSuppression"], _unpadded),
    "EfficientNMS_ONNX_TRT": _efficient_indices,
    "SoftNonMaxSuppression": _soft,
}
