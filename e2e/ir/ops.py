"""The operators of a graph, by the part that they play in fusion. `lowering/` writes each of them as TIR."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


POINTWISE = names("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Band BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Clip Cos Cosh Dequantize Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Quantize
    Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor
""")
MOVES = names("Concat DepthToSpace Expand Gather GatherElements Pad Reshape Resize Slice SpaceToDepth Tile Transpose")
# Each of these has the attribute `axes`.
REDUCTIONS = names("""
    ArgMax ArgMin QuantizeRange ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")
NORMALISATIONS = names("InstanceNormalization LayerNormalization LogSoftmax RMSNormalization Softmax")
POOLS = names("AveragePool MaxPool MaxPoolIndices")
CONVOLUTIONS = names("Conv ConvTranspose")
PRODUCTS = names("Gemm MatMul")
# A library runs each of these as a series of kernels, with which nothing fuses. `kernels/routines.py` lists them.
ROUTINES = names("""
    CumProd CumSum DeformableAttention DFT GridSample NonMaxSuppression NonZero Recurrence RoiAlign ScatterElements
    ScatterND STFT TopK
""")
# OWN holds the operators that ONNX lacks:
#   Band           keeps element (i, j) of each matrix if `low` <= j - i <= `high`, and fills the others
#   DeformableAttention sums, for each query and head, weighted samples of several feature maps
#   MaxPoolIndices finds in its first input the maxima that are its second
#   Quantize       and Dequantize take a scale, and perhaps a zero point, that broadcast against the data
#   QuantizeRange  gives the scale and the zero point that fit all of a tensor into uint8
#   Recurrence     the steps of an RNN, a GRU or an LSTM, after its input's product
OWN = names("Band DeformableAttention Dequantize MaxPoolIndices Quantize QuantizeRange Recurrence")

ROWWISE = REDUCTIONS | NORMALISATIONS
CONTRACTIONS = CONVOLUTIONS | PRODUCTS
LOWERED = POINTWISE | MOVES | ROWWISE | POOLS | CONTRACTIONS | ROUTINES
# Any other operator, or a form of one that cannot be lowered. It gets a fallback price.
OPAQUE = "Opaque"
# A kernel of a training step that no model has. Its attributes state its `kind`, its `shape` and any `macs`.
STATED = "Stated"
# Traffic between GPUs. Each is a kernel of the kind "collective", with the attribute `gpus`.
COLLECTIVES = names("AllGather AllReduce")

# Vector instructions for each element, where that is not one. A special function takes four lanes' time.
_COST = {"Gelu": 12, "Mish": 12, "Erf": 8, "Softplus": 8, "Tanh": 6, "Sigmoid": 6, "Elu": 6, "Selu": 6, "HardSwish": 4}
_COST |= {"Exp": 4, "Log": 4, "Sin": 4, "Cos": 4, "Sqrt": 4, "Reciprocal": 4, "HardSigmoid": 3, "Cast": 0}
_COST |= dict.fromkeys(names("Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan"), 12)
# An 8-bit kernel rescales its sums in any case.
_COST |= {"Quantize": 0, "Dequantize": 0}


def vector_cost(op: str) -> int:
    return _COST.get(op, 1) if op in POINTWISE else 0
