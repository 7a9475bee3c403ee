"""Which dtype each kernel runs in, given the model, `--dtype` and the device."""

import functools
from dataclasses import dataclass, replace

from cdmpp.e2e.ir.graph import FLOAT_DTYPES
from cdmpp.e2e.ir.task import Kind
from cdmpp.errors import DeviceError, Error
from cdmpp.predictor.roofline import uses_tensor_cores
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES, computed_as, dtype_names, is_quantised

_PRODUCT_KINDS: tuple[Kind, ...] = ("conv", "matmul", "attention", "routine")


@dataclass(frozen=True)
class Precision:
    device: Device
    storage: str | None  # of every float tensor; None keeps the model's own
    products: str | None  # of convolutions and matrix products; None follows the storage
    assumptions: tuple[str, ...] = ()
    tf32: bool = False  # fp32 products run as tf32
    tf32_kinds: tuple[Kind, ...] = _PRODUCT_KINDS  # of those that do
    stores_fp16: bool = False  # also where the device computes it no faster than fp32
    has_cache: bool = False  # the model's inputs are named as a KV cache is
    fp32_sums: bool = False  # fp16 products accumulate in fp32
    spares_layers: bool = False  # the graph itself says which products are quantised, as a language model's does

    @property
    def quantises_all_products(self) -> bool:
        """Whether the engine does, though the graph has them in floats."""
        return bool(self.products and is_quantised(self.products)) and not self.spares_layers

    @functools.cached_property
    def priced_device(self) -> Device:
        """The device, with the fp16 peak that such products reach."""
        device = self.device
        if self.stores_fp16 and "fp16" not in device.dtypes:
            return device.with_peak("fp16", device.peak_tflops["fp32"])
        if not self.fp32_sums or not (peak := device.fp16_fp32acc_tflops):
            return device
        return device.with_peak("fp16", peak)

    def dtype_of(self, kind: Kind, own: str) -> str:
        if is_quantised(own):  # a quantised model's own kernels stay so, unless another narrow type is asked for
            return self.products if self.products and is_quantised(self.products) else _fastest(own, self.device)
        if own not in self.priced_device.dtypes:
            raise DeviceError(
                f"The model is in {own}, which {self.device.name} lacks."
                f" Ask for a converted model with --dtype: it has {', '.join(self.device.dtypes)}."
            )
        if kind not in _PRODUCT_KINDS:
            return own
        if self.spares_layers:
            return own
        if self.products is None:
            return "tf32" if own == "fp32" and self.tf32 and kind in self.tf32_kinds else own
        return own if kind in ("attention", "routine") and is_quantised(self.products) else self.products


def _half(device: Device) -> str:
    return "fp16" if "fp16" in device.dtypes else "fp32"


def _fastest(narrow: str, device: Device) -> str:
    """The units decide, not their rates: a higher fp16 peak must not move a model to a type with twice the bytes."""
    half = _half(device)
    usable = narrow in device.dtypes and uses_tensor_cores(device, narrow) >= uses_tensor_cores(device, half)
    return narrow if usable else half


def check_dtype(dtype: str | None) -> None:
    if dtype not in (None, *dtype_names()):
        raise Error(f"Unknown dtype '{dtype}'. Choose from {', '.join(dtype_names())}.")


def for_language_model(precision: Precision) -> Precision:
    """Quantisers of language models convert only the products of the layers."""
    if not precision.quantises_all_products:
        return precision
    note = (
        f"The layers' matrix products run in {precision.products}. Attention, the output layer, any routers and the"
        f" rest run in {precision.storage}."
    )
    return replace(precision, spares_layers=True, assumptions=(note, *precision.assumptions[1:]))


def choose_precision(dtype: str | None, device: Device, preferred: str | None = None, *, tf32: bool) -> Precision:
    """`preferred` is the dtype of a model that an engine would convert if it had to. `tf32` is whether it may."""
    if dtype is None and preferred not in (None, *device.dtypes):
        half = _half(device)
        return Precision(device, half, half, (f"This device has no {preferred}, so the model runs in {half}.",))
    if dtype is None:
        return Precision(device, None, None, tf32=tf32 and "tf32" in device.dtypes)
    check_dtype(dtype)
    dtype = computed_as(dtype)
    if dtype not in device.dtypes:
        raise DeviceError(f"{device.name} ({device.title}) has no {dtype}. It has {', '.join(device.dtypes)}.")
    if not is_quantised(dtype):
        return Precision(device, FLOAT_DTYPES[DTYPES[dtype].storage], dtype)
    rest = _half(device)
    if _fastest(dtype, device) == rest:
        note = f"This device's tensor cores have no {dtype}, so the engine, which picks the fastest, runs {rest}."
        return Precision(device, rest, rest, (note,))
    notes = [f"Convolutions and matrix products run in {dtype}, the rest in {rest}."]
    if device.matrix_tflops(dtype) < device.matrix_tflops(rest):
        notes.append(f"{dtype} has a lower peak than {rest} on this device, so --dtype {rest} may be quicker.")
    return Precision(device, rest, dtype, tuple(notes))
