"""The reference schedule: how a vendor library would cut a kernel's output into thread blocks.

It depends on neither device nor dtype, so a shape is featurised once for all of them.
"""

from cdmpp.predictor.workload import Shape, Tiling

_TILES = {
    "conv": Tiling(128, 128),
    "grouped-conv": Tiling(128, 128),
    "matmul": Tiling(128, 128),
    "depthwise-conv": Tiling(64, 32),
    "pool": Tiling(64, 32),
    "pointwise": Tiling(1, 1024),
}
_QUERIES_PER_BLOCK = 128
_ROW_ELEMENTS_PER_BLOCK = 1024


def reference_tiling(shape: Shape) -> Tiling:
    nest = shape.nest
    if shape.kind == "attention":
        tile = Tiling(_QUERIES_PER_BLOCK, nest.n)
    elif shape.kind == "rows":
        tile = Tiling(max(1, _ROW_ELEMENTS_PER_BLOCK // nest.n), nest.n)
    else:
        tile = _TILES[shape.kind]
    return Tiling(min(tile.m, nest.m), min(tile.n, nest.n))
