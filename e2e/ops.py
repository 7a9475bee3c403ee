"""The operators of a graph, by the part that they play in fusion. `lower.py` lowers each of them to TIR."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


POINTWISE = _names("""
    Abs Add And BatchNormalization Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tanh Where Xor
""")
MOVES = _names("Concat DepthToSpace Expand Gather GatherElements Pad Reshape Resize Slice SpaceToDepth Tile Transpose")
# Each of these has the attribute `axes`.
REDUCTIONS = _names("""
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")
NORMALISATIONS = _names("InstanceNormalization LayerNormalization LogSoftmax RMSNormalization Softmax")
POOLS = _names("AveragePool MaxPool")
CONVOLUTIONS = _names("Conv ConvTranspose")
PRODUCTS = _names("Gemm MatMul")

ROWWISE = REDUCTIONS | NORMALISATIONS
CONTRACTIONS = CONVOLUTIONS | PRODUCTS
LOWERED = POINTWISE | MOVES | ROWWISE | POOLS | CONTRACTIONS
# Any other operator, or a form of one that cannot be lowered. It gets a fallback price.
OPAQUE = "Opaque"

# Vector instructions for each element, where that is not one. A special function takes four lanes' time.
_COST = {"Gelu": 12, "Mish": 12, "Erf": 8, "Softplus": 8, "Tanh": 6, "Sigmoid": 6, "Elu": 6, "Selu": 6, "HardSwish": 4}
_COST |= {"Exp": 4, "Log": 4, "Sin": 4, "Cos": 4, "Sqrt": 4, "Reciprocal": 4, "HardSigmoid": 3, "Cast": 0}


def vector_cost(op: str) -> int:
    return _COST.get(op, 1) if op in POINTWISE else 0
