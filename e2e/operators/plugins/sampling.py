"""Plugins that sample images at places that are data: regions, grids, and deformable convolutions and attention."""

from collections.abc import Sequence

from cdmpp.e2e.operators.composite import deformable_conv, positions
from cdmpp.e2e.operators.plugins.attributes import pair, setting
from cdmpp.e2e.operators.site import Rule, Site

# PyTorch's numbering
_INTERPOLATIONS = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")


def _grid_sampler(s: Site) -> str:
    mode = _INTERPOLATIONS[setting(s, "interpolation_mode", default=0)]
    padding, corners = _PADDINGS[setting(s, "padding_mode", default=0)], setting(s, "align_corners", default=0)
    return s.op("GridSample", *s.inputs[:2], mode=mode, padding_mode=padding, align_corners=corners)


def _deformable(s: Site, weight: str, bias: str, mask: str) -> str:
    return deformable_conv(
        s,
        [s.inputs[0], weight, s.inputs[1], bias, mask],
        strides=pair(s, "stride", default=1),
        dilations=pair(s, "dilation", default=1),
        pads=pair(s, "padding", default=0),
        groups=setting(s, "groups", "group", default=1),
    )


def _torchvision_deformable(s: Site) -> str:
    x, weight, offsets, mask, bias = s.inputs[:5]
    *window, groups, _, masked = (s.operand(i)[0] for i in range(5, 14))
    operands = [x, weight, offsets, bias, mask if masked else ""]
    return deformable_conv(s, operands, strides=window[:2], pads=window[2:4], dilations=window[4:], groups=groups)


def _regions(s: Site, levels: Sequence[str], boxes: str, images: str, size: Sequence[int], **attrs: object) -> str:
    """Each region is sampled from one level of the pyramid, so further levels add no work but their traffic."""
    if any(s.rank(level) != 4 for level in levels) or s.shape(boxes) != (s.size(images), 4):
        raise s.mismatch("it takes images and a list of regions")
    mode = setting(s, "mode", "pool_mode", default="avg")
    attrs = {
        "samples": max(0, setting(s, "sampling_ratio", default=0)),
        "scale": setting(s, "spatial_scale", default=1.0),
        "aligned": bool(setting(s, "aligned", "coordinate_transformation_mode", default=1)),
        "pooling": mode if isinstance(mode, str) else ("max", "avg")[mode],
        **attrs,
    }
    out = s.size(images), s.shape(levels[0])[1], *size
    return s.primitive("RoiAlign", [levels[0], boxes, images, *levels[1:]], out, s.dtype(levels[0]), **attrs)


def _numbered_regions(s: Site, levels: Sequence[str], rois: str, size: Sequence[int], **attrs: object) -> str:
    """A row has the image's number, the box, and perhaps an angle, which does not change the work."""
    images = s.cast(s.reshape(s.slice(rois, 1, 0, 1), s.shape(rois)[0]), "int64")
    return _regions(s, levels, s.slice(rois, 1, 1, 5), images, size, **attrs)


def _regions_by_image(s: Site, levels: Sequence[str], rois: str, size: Sequence[int], **attrs: object) -> str:
    batch, count = s.shape(rois)[:2]
    images = s.reshape(s.op("Expand", positions(s, batch, 0, 2), [batch, count]), -1)
    pooled = _regions(s, levels, s.reshape(rois, batch * count, 4), images, size, **attrs)
    return s.reshape(pooled, batch, count, *s.shape(pooled)[1:])


def _output_size(s: Site) -> list[int]:
    return [setting(s, "output_height", "out_h"), setting(s, "output_width", "out_w")]


def _pyramid(s: Site) -> str:
    size, samples = pair(s, "pooled_size", default=7), setting(s, "sampling_ratio", default=1)
    return _regions_by_image(s, s.inputs[1:], s.inputs[0], size, samples=samples)


def _crop_and_resize(s: Site) -> str:
    size = setting(s, "crop_height"), setting(s, "crop_width")
    return _regions_by_image(s, s.inputs[:1], s.inputs[1], size, samples=1)


def _torchvision_regions(s: Site) -> str:
    scale, *size, samples, aligned = (s.operand(i)[0] for i in range(2, 7))
    return _numbered_regions(s, s.inputs[:1], s.inputs[1], size, scale=scale, samples=max(samples, 0), aligned=aligned)


def _deformable_attention(s: Site) -> str:
    """Values, the levels' sizes and starts, the places to sample and their weights. It gives each head apart."""
    (batch, _, heads, width), (_, queries, _, levels, points, _) = s.shape(), s.shape(3)
    samples = batch, queries, heads, levels, points
    if s.shape(3) != (*samples, 2) or s.size(4) * 2 != s.size(3) or (s.size(1), s.size(2)) != (2 * levels, levels):
        raise s.mismatch("its places, weights and levels do not suit its values")
    tables = s.reshape(s.inputs[1], levels, 2), s.reshape(s.inputs[2], levels)
    inputs = [s.inputs[0], *tables, s.inputs[3], s.reshape(s.inputs[4], *samples)]
    return s.primitive("DeformableAttention", inputs, (batch, queries, heads, width), s.dtype())


def _merged_deformable_attention(s: Site) -> str:
    heads = _deformable_attention(s)
    return s.reshape(heads, *s.shape(heads)[:2], -1)


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["MMCVModulatedDeformConv2d", "ModulatedDeformConv2d"],
        lambda s: _deformable(s, s.inputs[3], s.input(4), s.inputs[2]),
    ),
    **dict.fromkeys(
        ["MMCVRoiAlign", "MMCVRoIAlignRotated"],
        lambda s: _numbered_regions(s, s.inputs[:1], s.inputs[1], _output_size(s)),
    ),
    **dict.fromkeys(
        ["MMCVMultiLevelRoiAlign", "MMCVMultiLevelRotatedRoiAlign"],
        lambda s: _numbered_regions(s, s.inputs[1:], s.inputs[0], _output_size(s)),
    ),
    **dict.fromkeys(["CropAndResize", "CropAndResizeDynamic"], _crop_and_resize),
    **dict.fromkeys(["MultilevelCropAndResize_TRT", "PyramidROIAlign_TRT"], _pyramid),
    "deform_conv2d": _torchvision_deformable,
    "grid_sampler": _grid_sampler,
    "MMCVDeformConv2d": lambda s: _deformable(s, s.inputs[2], "", ""),
    "MMCVMultiScaleDeformableAttention": _merged_deformable_attention,
    "MultiscaleDeformableAttnPlugin_TRT": _deformable_attention,
    "roi_align": _torchvision_regions,
    "ROIAlign_TRT": lambda s: _regions(s, s.inputs[:1], s.inputs[1], s.inputs[2], _output_size(s)),
}
