"""A small network whose work a test can raise in many ways, as ONNX text."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Net:
    batch: int | str = 64
    rows: int | str = 16
    width: int = 256
    hidden: int = 512
    blocks: int = 1
    activations: int = 1
    dtype: str = "float16"
    trips: int = 0  # of a loop after the blocks
    loop: str = "for"  # or "early", which the data can end, or "while", which states no bound
    unknown: int = 0  # how many of the blocks are one operator that cdmpp does not know
    repeats: int = 1  # an attribute of that operator
    selects: str = ""  # "mask" or "range": a further output, whose size depends on the data
    prefix: str = ""  # of every name

    def save(self, path):
        Path(path).write_text(self.text().replace("@", self.prefix))
        return path

    def text(self):
        kind = f"{self.dtype}[{self.batch},{self.rows},{self.width}]"
        inputs, outputs, nodes, inner = [f"{kind} @x0"], [f"{kind} @y"], [], [f"int64 @n = {{{self.trips}}}"]
        for i in range(self.blocks):
            inputs += [f"{self.dtype}[{self.width},{self.hidden}] @u{i}"]
            inputs += [f"{self.dtype}[{self.hidden},{self.width}] @d{i}"]
            nodes += self._block(i)
            inner += [f"{kind} @x{i + 1}"]
        last = f"@x{self.blocks}"
        nodes.append(self._loop(last, kind) if self.trips else f"@y = Identity({last})")
        if self.selects == "mask":
            outputs.append("int64[3,kept] @z")
            nodes.append(f"@z = NonZero({last})")
        elif self.selects == "range":
            inputs.append("int64 @length"), outputs.append("int64[kept] @z")
            inner += ["int64 @zero = {0}", "int64 @one = {1}"]
            nodes.append("@z = Range(@zero, @length, @one)")
        inner += ["bool @go = {1}", "float @floor = {0.5}"]
        return (
            '<ir_version: 10, opset_import: ["" : 20, "custom" : 1]>\n'
            f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) <{', '.join(inner)}> {{\n" + "\n".join(nodes) + "\n}\n"
        )

    def _block(self, i):
        if i < self.unknown:
            return [f"@x{i + 1} = custom.Block<repeats = {self.repeats}>(@x{i}, @u{i}, @d{i})"]
        chain = [f"@h{i}_{j + 1} = Tanh(@h{i}_{j})" for j in range(self.activations)]
        return [f"@h{i}_0 = MatMul(@x{i}, @u{i})", *chain, f"@x{i + 1} = MatMul(@h{i}_{self.activations}, @d{i})"]

    def _loop(self, source, kind):
        by_data = "@top = ReduceMax<keepdims = 0>(@o) @wide = Cast<to = 1>(@top) @more = Greater(@wide, @floor)"
        bound, condition = '""' if self.loop == "while" else "@n", "@more = Identity(@c)"
        return (
            f"@y = Loop({bound}, @go, {source}) <body = b (int64 @i, bool @c, {kind} @s) => (bool @more, {kind} @o)"
            f" {{ @o = Softmax(@s) {condition if self.loop == 'for' else by_data} }}>"
        )
