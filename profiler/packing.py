"""How the store packs its long values."""

import hashlib
import io
import json
import struct
import zlib

import onnx

from cdmpp.e2e.formats.onnx_binary import read_binary
from cdmpp.zoo.networks.network import Network, Packed

# Part of the store's format: change one byte and no store can be read. A schedule is too short to compress well
# alone, so zlib starts from these fragments of typical ones.
_DICTIONARY = (
    b'["GetBlock",[],["root","main"],["b0"]],["GetLoops",["b1"],[],["l2","l3"]],["SamplePerfectTile",["Split",["Fuse",'
    b'["Reorder",["Bind",["blockIdx.x"],["vthread.x"],["threadIdx.x"],["CacheWrite",["ReverseComputeAt",["CacheRead",'
    b'["SampleCategorical",["ReverseComputeInline",["Annotate",["meta_schedule.cooperative_fetch"],["Unannotate",'
    b'["meta_schedule.tiling_structure"],["meta_schedule.thread_extent_low_inclusive"],["EnterPostproc",[],[],[]],'
    b'["GetChildBlocks",["pragma_auto_unroll_max_step"],["pragma_unroll_explicit"],["DecomposeReduction",'
    b'[["FU",2,[0,1,2,3]],["SP",2,0,128,[32],1],["AN",2,0,5],["AN",2,1,6],["FU",1,[0,1,2,3]],["AN",1,0,5],["AN",1,1,6],'
    b'["RE",2,[0,5,1,6,2,7,10,11,3,8,12,4,9]],["FSP",3,0,1,3],["FSP",3,4,2,3],["RE",3,[0,4,1,5,2,6,3,7]],["CA",2,3,5],'
    b'["CHR",1,"shared",[2]],["CA",2,3,6],["CHR",0,"shared",[3]],["CA",1,4,6],["FU",5,[0,1]],["AN",5,0,5],'
    b'["FU",5,[1,2]],["AN",5,1,4],["FU",5,[2,3]],["AN",5,2,6],["FU",3,[0,1]],["FFSP",3,0,[2,1],1,1],["AN",3,1,6],'
    b'["RE",3,[0,5,10,15,1,6,11,16,2,7,12,17,20,23,21,24,3,8,13,18,22,25,4,9,14,19]],'
    b'[["CHW",3,"local"],["SP",3,0,128,[1,1,1,1],1],["SP",3,5,256,[1,2,1,1],1],["SP",3,10,14,[1,1,2,1],1],'
    b'["SP",3,15,14,[1,7,1,1],1],["SP",3,20,512,[2,1],1],["SP",3,23,1,[1,1],1],["SP",3,26,1,[1,1],1],'
    b'["RE",3,[0,5,10,15,1,6,11,16,2,7,12,17,20,23,26,21,24,27,3,8,13,18,22,25,28,4,9,14,19]],["FSP",4,0,1,3],'
    b'["FSP",4,4,2,3],["FSP",4,8,3,3],["FSP",4,12,4,3],["RE",4,[0,4,8,12,1,5,9,13,2,6,10,14,3,7,11,15]],["CA",3,4,11],'
    b'["CHR",2,"shared",[3]],["CA",3,4,14],["CHR",1,"shared",[4]],["CA",2,5,14],["CI",1],["FU",6,[0,1,2,3]],'
    b'["AN",6,0,5],["FU",6,[1,2,3,4]],["AN",6,1,4],["FU",6,[2,3,4,5]],["AN",6,2,6],["FU",4,[0,1,2,3]],'
    b'["SP",4,0,16,[1],1],["AN",4,1,2],["FFSP",4,0,[4,3,2,1],1,1],["AN",4,1,6],["FU",2,[0,1,2,3]],["SP",2,0,16,[1],1],'
    b'["AN",2,1,2],["FFSP",2,0,[4,3,2,1],1,1],["AN",2,1,6],["PR",5,0,"auto_unroll_max_step$512"]]'
)


def pack_text(text: str) -> bytes:
    packer = zlib.compressobj(zdict=_DICTIONARY)
    return packer.compress(text.encode(errors="surrogatepass")) + packer.flush()


def unpack_text(packed: bytes) -> str:
    return zlib.decompressobj(zdict=_DICTIONARY).decompress(packed).decode(errors="surrogatepass")


def pack_times(times: tuple[float, ...]) -> bytes:
    return struct.pack(f"<{len(times)}d", *times)


def unpack_times(packed: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(packed) // 8}d", packed)


def pack_network(network: Network) -> bytes:
    """A line of JSON, with the fields of `Network` that are set, and then the ONNX model without its weights."""
    defaults = Network._field_defaults
    fields = {name: getattr(network, name) for name in defaults if getattr(network, name) != defaults[name]}
    fields.pop("module", None)  # The model that it was traced to is kept, and none of its code.
    fields["idle"] = list(network.idle.items())  # Its keys are not text.
    model = read_binary(io.BytesIO(network.model.SerializeToString())).SerializeToString(deterministic=True)
    return zlib.compress(json.dumps(fields, sort_keys=True).encode() + b"\n" + model)


def unpack_network(packed: bytes) -> Network:
    line, _, model = zlib.decompress(packed).partition(b"\n")
    fields = json.loads(line)
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    fields["warnings"] = tuple(map(tuple, fields.get("warnings", ())))
    fields["packed"] = {name: Packed(*form) for name, form in fields.get("packed", {}).items()}
    fields["repeats"] = {layer: tuple(copies) for layer, copies in fields.get("repeats", {}).items()}
    fields["idle"] = {Packed(*form) if form else None: elements for form, elements in fields["idle"]}
    return Network(onnx.ModelProto.FromString(model), **fields)


def graph_digest(packed: bytes) -> str:
    """The digest of a packed network's content, since zlib's builds compress differently."""
    return hashlib.blake2b(zlib.decompress(packed), digest_size=16).hexdigest()
