"""Parse a device's spec. The catalogue, users' own TOML files, stores and calibrated devices share the format."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any, get_args

from cdmpp.errors import DeviceError
from cdmpp.files.documents import Document, DocumentError, Place, check_version, decimal, folded, typed
from cdmpp.zoo.device import OTHER_VENDOR, VENDORS, Device, fields_of, peak_names

FORMAT_VERSION = 1
_ENGINES = ("matrix", "vector")
_MOST_ENGINES, _LARGEST = 1024, 1e8
_LEAST_PLAUSIBLE = 10  # MHz or GB/s


def parse_spec_file(path: Path, text: str) -> Device:
    document = Document(f"Device spec {path}", text)
    try:
        return _plausible(parse_device(document.toml(), path.stem))
    except DocumentError as error:
        raise DeviceError(document.explain(error)) from None


def _plausible(device: Device) -> Device:
    """Who writes decimal commas writes a thousand as 1.000, and a data sheet may give its clocks in GHz."""
    for key in ("boost_mhz", "base_mhz", "bandwidth_gbs"):
        value = getattr(device, key)
        if value < _LEAST_PLAUSIBLE and (key != "bandwidth_gbs" or round(value, 2) != value == round(value, 3)):
            raise DocumentError(f"{key} is only {value:g}. Is {1000 * value:g} meant?", (key,))
    return device


def parse_device(table: Mapping[str, Any], default_name: str, vendors: tuple[str, ...] = VENDORS) -> Device:
    version = folded(table, ()).get("format_version", FORMAT_VERSION)
    check_version(_number(("format_version",), version), FORMAT_VERSION)
    declared = fields_of("label", "figure", "optional")
    keys = {*declared, "peak_tflops", "engines", "sources", "format_version"}
    spec = folded(table, (), keys)
    for name in ("peak_tflops", "engines"):
        for key in folded(spec.get(name, {}), (name,)).keys() & keys:
            raise DocumentError(f"unknown key '{name}.{key}'. Move it above the first [table].", (name, key))
    spec.setdefault("base_mhz", spec.get("boost_mhz"))
    _require(spec, (), [*(key for key, field in declared.items() if field.default is MISSING), "peak_tflops"])
    values = {key: _value(field, spec[key]) for key, field in declared.items() if key in spec}
    values["vendor"] = values["vendor"].strip().lower()
    if values["vendor"] not in vendors:
        known = f"only nvidia and amd GPUs. For any other accelerator, say {OTHER_VENDOR}."
        raise DocumentError(f"vendor is '{values['vendor']}', but the predictor knows {known}", ("vendor",))
    values["name"] = values.get("name", "").strip() or default_name
    values["title"] = values.get("title") or values["name"]
    values["target"] = _target(values.get("target", ""))
    engines = _table(spec, "engines", _ENGINES, _ENGINES) if "engines" in spec else {}
    return Device(
        **values,
        peak_tflops=_table(spec, "peak_tflops", peak_names(), ("fp32",)),
        engines={kind: _whole(("engines", kind), engines[kind], _MOST_ENGINES) for kind in sorted(engines)},
        sources={source: str(what) for source, what in typed(("sources",), spec.get("sources", {}), dict).items()},
    )


def _value(field: Field[Any], value: object) -> Any:
    """A spec's value for a field of `Device`, read by the field's type."""
    place, kind = (field.name,), (get_args(field.type) or [field.type])[0]
    if isinstance(field.default, tuple):
        return tuple(map(str, typed(place, value, list)))
    if kind not in (int, float):
        return typed(place, value, kind)
    number = _number(place, value, may_be_zero=field.metadata["may_be_zero"])
    return _whole(place, number) if kind is int else number


def _target(text: str) -> str:
    """NVIDIA's are also written sm86, SM 8.6, 8.6 and sm_90a."""
    text = text.strip().lower()
    match = re.fullmatch(r"(?:sm|compute)?[ _-]?(\d\d?)[.,]?(\d)[af]?", text)
    return f"sm_{match[1]}{match[2]}" if match else text


def _table(spec: Mapping[str, Any], name: str, known: tuple[str, ...], required: tuple[str, ...]) -> dict[str, float]:
    _require(table := folded(spec[name], (name,), known), (name,), required)
    return {key: _number((name, key), value) for key, value in table.items()}


def _require(table: Mapping[str, Any], place: tuple[str, ...], keys: Collection[str]) -> None:
    if missing := [".".join([*place, key]) for key in keys if key not in table]:
        raise DocumentError(f"it lacks {', '.join(missing)}.", place)


def _number(place: Place, value: object, *, may_be_zero: bool = False) -> float:
    key = ".".join(map(str, place))
    if isinstance(value, str):
        try:
            value = decimal(value)
        except ValueError as error:
            raise DocumentError(f"{key} must be a number without a unit: {error}.", place) from None
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < math.inf:
        raise DocumentError(f"{key} must be a number, not {value!r}.", place)
    if value < 0 or (value == 0 and not may_be_zero):
        raise DocumentError(f"{key} must be above zero, not {value}.", place)
    if value and not 1 / _LARGEST <= value <= _LARGEST:
        raise DocumentError(f"{key} is beyond any device.", place)
    return float(value)


def _whole(place: Place, value: float, most: float = math.inf) -> int:
    if not value.is_integer() or value > most:
        limit = f" up to {most}" if value > most else ""
        raise DocumentError(f"{'.'.join(map(str, place))} must be a whole number{limit}, not {value:g}.", place)
    return int(value)
