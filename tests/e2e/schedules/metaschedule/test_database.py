import tarfile

import pytest
import tvm
from tvm import te, topi

from cdmpp.e2e.kernels import describe
from cdmpp.e2e.schedules.metaschedule.database import Database
from cdmpp.e2e.schedules.metaschedule.recognise import workload_of
from cdmpp.e2e.schedules.metaschedule.traces import replay_trace
from cdmpp.e2e.schedules.metaschedule.tuning_records import RECORD_FILE, WORKLOAD_FILE
from cdmpp.errors import DataError
from cdmpp.predictor.workload import Conv, MatMul, Pool, Rows, Workload, canonical
from cdmpp.zoo.networks.cnns import resnet
from helpers import SHARED, kernels_of, model, needs_shared
from tuning import dense, module_of, write_database, write_old_database

DENSE = Workload(MatMul(1, 16, 24, 8), "fp32", 1)
CONV = Conv(2, 4, (12, 8), (12, 8), (3, 3), (1, 1), 6)
NCHW, NHWC = (2, 4, 12, 8), (2, 12, 8, 4)


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[2,4,9,7] x) => (y) { c = Conv<strides=[2,1], pads=[1,1,1,1]>(x, w, b) y = Relu(c) }", {"w": (6, 4, 3, 3), "b": (6,)}),
        ("(float[1,4,9,9] x) => (y) { c = Conv<dilations=[2,2], pads=[2,2,2,2]>(x, w) y = Add(c, x) }", {"w": (4, 4, 3, 3)}),
        ("(float[1,4,9,9] x) => (y) { y = Conv<strides=[2,2]>(x, w) }", {"w": (6, 4, 1, 1)}),
        ("(float[2,4,9,9] x) => (y) { y = Conv(x, w) }", {"w": (6, 4, 1, 7)}),
        ("(float[1,4,9,9] x) => (y) { y = Conv<group=2>(x, w) }", {"w": (6, 2, 3, 3)}),
        ("(float[1,4,9,9] x) => (y) { y = Conv<group=4>(x, w) }", {"w": (4, 1, 3, 3)}),
        ("(float[1,4,20] x) => (y) { y = Conv(x, w) }", {"w": (6, 4, 5)}),
        ("(float[1,2,5,6,7] x) => (y) { y = Conv(x, w) }", {"w": (3, 2, 3, 3, 3)}),
        ("(float[1,4,5,5] x) => (y) { y = ConvTranspose<strides=[2,2]>(x, w) }", {"w": (4, 3, 4, 4)}),
        ("(float[1,8] x) => (y) { g = Gemm<transB=1>(x, w, b) y = Tanh(g) }", {"w": (5, 8), "b": (5,)}),
        ("(float[2,3,8] x) => (y) { y = MatMul(x, w) }", {"w": (8, 5)}),
        ("(float16[2,1,3,8] a, float16[4,8,5] b) => (y) { y = MatMul(a, b) }", {}),
        ("(float[3,8] x) => (q, k) { q = MatMul(x, v) k = MatMul(x, w) }", {"v": (8, 5), "w": (8, 5)}),
        ("(float[2,4,9,9] x) => (y) { y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x) }", {}),
        ("(float[2,4,9,9] x) => (y) { y = GlobalAveragePool(x) }", {}),
        ("(float[6,10] x) => (y) { y = Softmax(x) }", {}),
        ("(float[6,10] a, float[10] b) => (y) { y = Mul(a, b) }", {}),
    ],
)  # fmt: skip
def test_a_lowered_task_is_recognised_as_it_is_described(text, weights):
    (task,) = kernels_of(model(f"g {text}", **weights))
    assert workload_of(module_of(task)) == canonical(describe.workload(task, describe.own_dtype(task)))


@pytest.mark.parametrize(
    ("operator", "shapes", "expected"),
    [
        (lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1), [NHWC, (3, 3, 4, 6)], CONV),
        (lambda x, w: topi.nn.conv2d_NCHWc(x, w, 1, 1, 1, "NCHW2c", "NCHW3c"), [(2, 2, 12, 8, 2), (2, 2, 3, 3, 2, 3)], CONV),
        (lambda x, w: topi.nn.conv2d_winograd_nhwc(x, w, 1, 1, 1, "float32"), [NHWC, (3, 3, 4, 6)], CONV),
        (lambda x, w: topi.nn.conv2d_winograd_nchw(x, w, 1, 1, 1, "float32", True), [NCHW, (6, 6, 4, 6)], CONV),
        (lambda x, w: topi.nn.depthwise_conv2d_nhwc(x, w, 1, 1, 1), [NHWC, (3, 3, 4, 1)], Conv(2, 4, (12, 8), (12, 8), (3, 3), (1, 1), 4, 4)),
        (lambda x: topi.nn.pool2d(x, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), "avg", layout="NHWC"), [NHWC], Pool(2, 4, (12, 8), (6, 4), (2, 2), (2, 2))),
        (lambda x: topi.nn.adaptive_pool(x, (1, 1), "avg"), [NCHW], Rows(8, 96, 1, 1, True)),
        (lambda x, a, b: topi.nn.layer_norm(x, a, b, [1]), [(20, 8), (8,), (8,)], Rows(20, 8, 2)),
        (topi.nn.batch_matmul, [(3, 4, 8), (3, 5, 8)], MatMul(3, 4, 5, 8)),
        (lambda a, b, c: topi.matmul(topi.matmul(a, b), c), [(4, 4)] * 3, None),
        (lambda a, b, c: topi.matmul(topi.nn.softmax(topi.matmul(a, b)), c), [(4, 4)] * 3, None),
        (topi.sort, [(4, 8)], None),
        (topi.nn.relu, [(te.var("n"), 8)], None),
    ],
)  # fmt: skip
def test_other_pipelines_layouts_and_algorithms(operator, shapes, expected):
    inputs = [te.placeholder(shape) for shape in shapes]
    with tvm.target.Target("llvm"):
        workload = workload_of(module_of([*inputs, operator(*inputs)]))
    assert (workload and workload.shape) == expected


@pytest.mark.parametrize("write", [write_database, write_old_database])
def test_best_is_the_fastest_measured_record_of_that_work(tmp_path, write):
    database = Database(write(tmp_path, costs=(3e-5, 1e10, 1e-5, 2e-5)))
    record = database.best(DENSE)
    assert (record.costs, database.targets) == ((1e-5,), ("sm_80",))
    assert 'T.thread_binding(128, thread="threadIdx.x")' in replay_trace(record.definition, record.trace).mod.script()
    assert database.best(Workload(DENSE.shape, "tf32")) == record
    assert database.best(Workload(MatMul(1, 24, 16, 8), "fp32")) == record
    assert database.best(Workload(Conv(1, 8, (4, 4), (4, 4), (1, 1), (1, 1), 24), "fp32")) == record
    assert database.best(Workload(DENSE.shape, "fp16")) is None
    assert database.best(Workload(MatMul(1, 16, 24, 9), "fp32")) is None


def test_the_closest_epilogue_beats_a_faster_record(tmp_path):
    x, w, residual = te.placeholder((16, 8)), te.placeholder((24, 8)), te.placeholder((16, 24))
    y = topi.nn.dense(x, w)
    write_database(tmp_path, [[x, w, y]], costs=[1e-5])
    write_database(tmp_path, [[x, w, topi.nn.relu(y)]], costs=[2e-5])
    database = Database(write_database(tmp_path, [[x, w, residual, topi.nn.relu(y + residual)]], costs=[3e-5]))
    wanted = [Workload(MatMul(1, 16, 24, 8, residuals), "fp32", ops) for residuals, ops in ((0, 0), (0, 4), (1, 0))]
    assert [database.best(workload).costs for workload in wanted] == [(1e-5,), (2e-5,), (3e-5,)]


def test_a_database_of_a_models_tasks_serves_all_of_them(tmp_path):
    tasks = kernels_of(resnet((1, 1), bottleneck=False, width=8, size=32))
    database = Database(write_database(tmp_path, tasks, costs=[1e-5]))
    assert all(database.best(describe.workload(task, "fp32")) for task in tasks)


def test_cpu_records_and_damaged_lines_are_passed_over(tmp_path):
    write_database(tmp_path, [dense(k=4), dense()], costs=[2e-5])
    write_database(tmp_path, costs=[1e-6], target="llvm")
    write_database(tmp_path, costs=[1e-7])
    *records, last = (tmp_path / RECORD_FILE).read_bytes().splitlines(keepends=True)
    (tmp_path / RECORD_FILE).write_bytes(b"".join([*records, last[:50], last]))  # tuning was killed, and resumed
    (tmp_path / WORKLOAD_FILE).write_bytes(b'["0","AAAA"]\n' + (tmp_path / WORKLOAD_FILE).read_bytes().splitlines()[1])
    assert Database(tmp_path).best(DENSE).costs == (2e-5,)


def test_the_fingerprint_follows_the_content_wherever_it_lies(tmp_path):
    first = Database(write_old_database(tmp_path / "a"))
    write_old_database(tmp_path / "b" / "logs" / "run")
    assert Database(tmp_path / "b").fingerprint == first.fingerprint
    assert Database(write_old_database(tmp_path / "a", costs=[1e-5])).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda folder: None, "does not exist"),
        (lambda folder: folder.touch(), "is not a folder"),
        (lambda folder: folder.mkdir(), "holds no MetaSchedule database"),
        (lambda folder: [write_database(folder / name) for name in "ab"], "2 MetaSchedule databases: a, b"),
        (lambda folder: (write_database(folder) / WORKLOAD_FILE).unlink(), f"lacks its {WORKLOAD_FILE}"),
        (lambda folder: write_database(folder, []), r"no measured record\.$"),
        (lambda folder: write_database(folder, costs=[1e10] * 2), r"no measured record \(failed run: 2\)"),
        (lambda folder: write_database(folder, target="llvm"), "tuned for a CPU"),
        (lambda folder: (write_database(folder) / WORKLOAD_FILE).write_text('["0","AAAA"]'), "No workload .* can be used"),
    ],
)  # fmt: skip
def test_a_folder_that_cannot_serve_is_refused(tmp_path, prepare, message):
    prepare(tmp_path / "db")
    with pytest.raises(DataError, match=message):
        Database(tmp_path / "db").best(DENSE)


@needs_shared
def test_a_database_from_relay_serves_every_kernel_of_resnet34(tmp_path):
    with tarfile.open(SHARED / "data/schedules/bennu/metaschedule-a100.tar.xz", "r|xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name.rpartition("/")[2]).write_bytes(archive.extractfile(member).read())
    database = Database(tmp_path)
    tasks = {task.key: task for task in kernels_of(resnet((3, 4, 6, 3), bottleneck=False))}
    for task in tasks.values():
        record = database.best(describe.workload(task, "fp32"))
        assert "threadIdx.x" in replay_trace(record.definition, record.trace).mod.script()
