from dataclasses import replace

from helpers import kernels_of, model


def test_keys_are_those_that_stores_already_hold():
    (task,) = kernels_of(model("g (float[4] x) => (float[] y) { a = Relu(x) y = Elu(a) }"))
    assert task.key == "49b4d21f13d850ee31bb54c5"
    packed = {name: replace(x, packed="int8", packed_bits=8.0, constant=True) for name, x in task.tensors.items()}
    assert replace(task, layout="blocked", tensors=packed).key == "7e7143e5d3bf66a6557c1947"
