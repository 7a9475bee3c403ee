"""Resize and Upsample, as a line for each axis that says where in the input an output pixel lies."""

import numpy as np

from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.errors import ModelError

COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")


def _resize(s: Site) -> str:
    shape, out, legacy = s.shape(), list(s.out), s.opset < 11
    if s.tracer.resized and s.input(3) in s.draft.stored:
        raise ModelError(
            f"--shape cannot apply: the node '{s.origin.name}' resizes to a size that was fixed at export."
            " Export the model at the new size, or with open dimensions."
        )
    mode = s.attr("mode", "nearest").removeprefix("bi")
    coordinates = "asymmetric" if legacy else s.attr("coordinate_transformation_mode", "half_pixel")
    scales = [new / old for old, new in zip(shape, out, strict=True)]
    given = s.value(1 if legacy else 2)
    stated = s.attr("scales", ()) if given is None else given.tolist()
    for axis, scale in zip(s.attr("axes", range(len(shape))), stated, strict=False):
        # Runtimes multiply in float32, which can give one pixel more than ONNX's inference.
        scales[axis], out[axis] = scale, int(np.float32(scale) * np.float32(shape[axis]))
    antialiased = s.attr("antialias") and min(scales) < 1
    if mode not in ("nearest", "linear", "cubic") or antialiased or coordinates == "tf_crop_and_resize":
        raise UnsupportedError
    if tuple(out) == shape:
        return s.view()
    return s.primitive(
        "Resize",
        s.inputs[:1],
        out,
        s.dtype(),
        mode=mode,
        lines=tuple((i, *line(coordinates, shape[i], out[i], scale)) for i, scale in enumerate(scales) if scale != 1),
        rounding="floor" if legacy else s.attr("nearest_mode", "round_prefer_floor"),
        cubic=(s.attr("cubic_coeff_a", -0.75), s.attr("exclude_outside", 0)),
    )


def line(coordinates: str, old: int, new: int, scale: float) -> tuple[float, float, float]:
    """(a, scale, b), where pixel i lies at (i + a) / scale + b."""
    if min(old, new) <= 1 and coordinates == "align_corners":
        return 0, 1, 0
    return {
        "align_corners": (0, (new - 1) / max(old - 1, 1), 0),
        "asymmetric": (0, scale, 0),
        "half_pixel": (0.5, scale, -0.5),
        "half_pixel_symmetric": (0.5, scale, (old - new / scale) / 2 - 0.5),
        "pytorch_half_pixel": (0.5, scale, -0.5) if new > 1 else (0, 1, 0),
        "tf_half_pixel_for_nn": (0.5, scale, 0),
    }[coordinates]


RULES: dict[str, Rule] = dict.fromkeys(["Resize", "Upsample"], _resize)
