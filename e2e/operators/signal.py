"""Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones."""

from cdmpp.e2e.operators.site import Rule, Site


def _check_parts(s: Site, x: str) -> None:
    if s.rank(x) < 2 or s.shape(x)[-1] not in (1, 2):
        raise s.mismatch("the last axis must hold a real part, or a real and an imaginary one")


def _fourier(s: Site) -> str:
    _check_parts(s, s.inputs[0])
    axis = s.operand(2, default=[-2])[0] if s.opset >= 20 else s.attr("axis", 1)
    axis, out = range(s.rank())[axis], [*s.shape()[:-1], 2]
    inverse, onesided = s.attr("inverse", 0), s.attr("onesided", 0)
    to_real = inverse and onesided
    (length,) = s.operand(1, default=[2 * (out[axis] - 1) if to_real else out[axis]])
    if length < 1 or axis == s.rank() - 1:
        raise s.mismatch(f"it cannot transform {length} points along axis {axis}")
    out[axis] = length // 2 + 1 if onesided and not inverse else length
    out[-1] = 1 if to_real else 2
    attrs = {"axis": axis, "length": length, "inverse": inverse, "onesided": onesided}
    return s.write("DFT", s.inputs[:1], [(s.outputs[0], out, s.dtype())], attrs)[0]


def _short_time_fourier(s: Site) -> str:
    """PyTorch leaves out the last axis of a real signal, which ONNX Runtime accepts."""
    signal = s.reshape(s.inputs[0], *s.shape(), 1) if s.rank() == 2 else s.inputs[0]
    _check_parts(s, signal)
    (batch, samples, _), (hop,), onesided = s.shape(signal), s.operand(1), s.attr("onesided", 1)
    length = s.size(2) if s.input(2) else s.operand(3, default=[samples])[0]
    if hop < 1 or not 1 <= length <= samples:
        raise s.mismatch(f"the signal has no frames of {length} samples at a step of {hop}")
    out = batch, (samples - length) // hop + 1, length // 2 + 1 if onesided else length, 2
    inputs = [signal, s.input(2) or s.filled([length], 1, s.dtype())]
    attrs = {"hop": hop, "length": length, "onesided": onesided}
    return s.write("STFT", inputs, [(s.outputs[0], out, s.dtype())], attrs)[0]


RULES: dict[str, Rule] = {"DFT": _fourier, "STFT": _short_time_fourier}
