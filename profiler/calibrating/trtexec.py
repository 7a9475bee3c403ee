"""Read the logs of TensorRT's trtexec: what each run built, and how long the GPU took."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PureWindowsPath
from typing import NamedTuple

from cdmpp.errors import DataError

# The first and the last line of a run both hold its command.
_BANNER = re.compile(r"&&&& (?:RUNNING|PASSED|FAILED) TensorRT\.trtexec([^#\n]*)#(.*)")
_RUN = re.compile(r"(?s).+?(?:&&&& (?:PASSED|FAILED)[^\n]*|(?=&&&& RUNNING)|\Z)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MEDIAN = re.compile(
    r"GPU Compute Time: min\b.*\bmedian = (\S+) ms"  # since TensorRT 8
    r"|GPU Compute *\n(?:.*\b(?:min|max|mean): .*\n)*.*\bmedian: (\S+) ms"
)
_DEFAULTED_SHAPE = re.compile(r"required for input: (.+?), but no shapes were provided.* overriding shape to: (\S+)")
_NARROW_DTYPES = ("fp8", "int8", "fp16", "bf16")  # the quickest first
_BEST = {"int8", "fp16", "bf16"}
_FIRST_WITH_TF32 = 8.0  # compute capability
_ALWAYS_STRONGLY_TYPED = 110000  # TensorRT 11, as the banner writes it


class Types(NamedTuple):
    """What TensorRT was allowed to compute in."""

    allowed: tuple[str, ...]  # the quickest first
    strong: bool  # The model's own types hold, and `allowed` is only for its fp32.


@dataclass(frozen=True)
class Run:
    line: int
    version: str
    command: str
    text: str

    @cached_property
    def flags(self) -> dict[str, str]:
        """The log has lost the command's quotes, so a value goes on until the next flag."""
        found = re.findall(r"\s--(\w+)(?:=(.*?))?(?=\s+--?[A-Za-z]|\s*$)", self.command)
        return {name: value.strip('"') for name, value in found}

    @property
    def median_ms(self) -> str | None:
        match = _MEDIAN.search(self.text)
        return (match[1] or match[2]) if match and "&&&& FAILED" not in self.text else None

    @property
    def only_builds(self) -> bool:
        return bool(self.flags.keys() & {"skipInference", "buildOnly"})

    @property
    def gpu(self) -> str:
        return self._stated("Selected Device")

    @property
    def model(self) -> str:
        if not (model := self.flags.get("onnx")):
            raise DataError("the run has no --onnx. Give its time in a table, with the model as an ONNX file")
        return model

    @property
    def types(self) -> Types:
        capability = re.match(r"\d+\.\d", self._stated("Compute Capability"))
        has_tf32 = not capability or float(capability[0]) >= _FIRST_WITH_TF32
        tf32_off = "noTF32" in self.flags or "Disabling TF32" in self.text
        wide = ("tf32", "fp32") if has_tf32 and not tf32_off else ("fp32",)
        version = re.search(r"v(\d+)", self.version)
        if "stronglyTyped" in self.flags or (version and int(version[1]) >= _ALWAYS_STRONGLY_TYPED):
            return Types(wide, strong=True)
        asked = self.flags.keys() | (_BEST if "best" in self.flags else set())
        return Types((*(dtype for dtype in _NARROW_DTYPES if dtype in asked), *wide), strong=False)

    def shapes(self, build: "Run") -> list[str]:
        """Each as --shapes writes it. A later one replaces an earlier one for the same input."""
        defaulted = [f"{name}:{shape}" for name, shape in _DEFAULTED_SHAPE.findall(self.text)]
        built = build.flags.get("optShapes") or build.flags.get("shapes", "")
        return [built, *defaulted, self.flags.get("shapes", "")]

    def build_among(self, runs: Sequence["Run"]) -> "Run":
        """The run that built this one's engine. The flags of a run that loads one say nothing of its types."""
        if not (engine := self.flags.get("loadEngine")):
            return self
        for name_of in (PureWindowsPath, lambda path: PureWindowsPath(path).name):
            builds = [run for run in runs if name_of(run.flags.get("saveEngine", "")) == name_of(engine)]
            if earlier := [run for run in builds if runs.index(run) < runs.index(self)]:
                return earlier[-1]
            if len(builds) == 1:
                return builds[0]
        raise DataError(f"the run loads {engine}, whose model and dtype it does not state. Add the log of its build")

    def refuse_unlike_estimates(self, build: "Run") -> None:
        flags = self.flags
        if (build.flags | flags).get("useDLACore", "-1") != "-1":
            raise DataError("the run used --useDLACore, and cdmpp estimates only the GPU")
        if build.flags.get("sparsity") == "force":
            raise DataError("the run used --sparsity=force, which prunes the weights")
        if flag := next((name for name in ("streams", "infStreams") if flags.get(name, "1") != "1"), None):
            raise DataError(f"with --{flag}={flags[flag]}, passes share the GPU and each takes longer. Time one stream")

    def _stated(self, label: str) -> str:
        match = re.search(rf"\] {label}: (.*)", self.text)
        return match[1].strip() if match else ""


def read_runs(text: str) -> Iterator[Run]:
    """Nothing if the text is no such log. A run may lack its first line or its last."""
    line = 1
    for part in _RUN.findall(_COLOUR.sub("", text)):
        if banner := _BANNER.search(part):
            yield Run(line + part.count("\n", 0, banner.start()), banner[1], banner[2], part)
        line += part.count("\n")
