"""The logs here are made up: they test reading, and train nothing."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile

import pytest

from cdmpp.e2e.schedules.ansor.sketches import candidates
from cdmpp.e2e.schedules.computation import computation
from cdmpp.profiler.packing import unpack_text
from cdmpp.profiler.store import open_store
from helpers import ROOT, SHARED, needs_shared

TABLE = "device,dtype,latency_us,m,n,k\nt4,fp16,12.5,64,128,256\n"
CONV = ("conv2d_layer", 1, 8, 14, 14, 16, 3, 3, 1, "SAME")
STEPS = [["FU", 1, [0, 1]], ["SP", 1, 0, 4096, [32], 1], ["AN", 1, 0, 5], ["AN", 1, 1, 6]]
WORKLOADS = '["11", "AAAAAAAAAAAAfirst"]\n["12", "AAAAAAAAAAAAsecond"]\n'
TRACE = [[["GetBlock", [], ["root", "main"], ["b0"]]], []]


def record(key=("relu_layer", 64, 64), steps=STEPS, target="cuda -keys=cuda,gpu", costs=(1e-5,), error=0, time=1):
    task = [json.dumps(key), target, [8 if "llvm" in target else -1, 32, 64, 0, 0, 0, 0, 0], "", 0, []]
    return json.dumps({"i": [task, [[], steps]], "r": [costs, error, 1.5, time], "v": "v0.6"}) + "\n"


def tuning_record(workload, costs):
    return json.dumps([workload, [TRACE, costs, {"kind": "cuda", "arch": "sm_80"}, []]]) + "\n"


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def tar(files, compression=""):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return data.getvalue()


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


LOG = record(costs=(1e-5, 3e-5)) + record(costs=(4e-5,))
RECORDS = tuning_record(1, [1e-5, 3e-5]) + tuning_record(1, [4e-5]) + tuning_record(0, [1e10])
DATABASE = {"db/database_tuning_record.json": RECORDS, "db/database_workload.json": WORKLOADS}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def write(tmp_path):
    def run(files):
        for name, content in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(as_bytes(content))
        return tmp_path / "in"

    return run


@pytest.fixture
def imported(write, store, cli_json):
    """Write files and import their folder, or one path in it. Gives the report and all of the stored schedules."""

    def run(files, *flags, path=""):
        report = cli_json("import", write(files) / path, "--store", store, *flags)
        with open_store(store) as opened:
            return report, list(opened.schedules())

    return run


def latencies(records):
    return sorted(round(record.latency_us, 6) for record in records)


def test_a_record_comes_back_whole(imported):
    _, records = imported({"mine/t4.log": LOG})
    first, second = sorted(records, key=lambda record: record.latency_us)
    assert (first.source, first.device.name, first.format) == ("mine", "t4", "ansor")
    assert (first.workload, json.loads(first.schedule)) == ('["pointwise","float32",[64,64],["relu"]]', STEPS)
    assert (first.latency_us, *first.repeats_us) == pytest.approx((20, 10, 30))
    assert first.workload is second.workload
    assert records[0].id < records[1].id


FORMS = {
    "windows": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": LOG.encode("utf-16"),
    "comments": "# tuned on Monday\n\n" * 5 + LOG.replace("\n", "\n  \n# next\n").rstrip(),
    "joined": b"".join(line.encode("utf-8-sig") for line in LOG.splitlines(keepends=True)),
    "keys-reversed": "\n".join(json.dumps(dict(reversed(json.loads(line).items()))) for line in LOG.splitlines()),
    "gz": gzip.compress(LOG.encode("utf-16")),
    "xz": lzma.compress(LOG.encode()),
    "bz2": bz2.compress(LOG.encode()),
    **{f"tar-{kind}": tar({"LICENSE": "MIT", "a/b.json": LOG}, kind) for kind in ("", "gz", "xz", "bz2")},
    "zip": zipped({"a/b": LOG, "__MACOSX/a/._b": "x"}),
    "nested": tar({"inner.zip": zipped({"b.gz": gzip.compress(LOG.encode())})}, "gz"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_holds_the_same_records(imported, form):
    report, records = imported({"t4.data": FORMS[form]}, path="t4.data")
    assert (latencies(records), report["tables"][0]["skipped"], report["damaged"]) == ([20, 40], 0, [])
    assert imported({"elsewhere/t4.log": LOG}, path="elsewhere")[1] == records


def test_a_second_timing_is_a_second_record_and_a_copy_is_not(imported):
    report, records = imported({"t4.log": record() + record(time=2) + record()})
    assert (len(records), report["tables"][0]["already_stored"]) == (2, 1)


@pytest.mark.parametrize(
    ("key", "stage", "shape", "reduction"),
    [
        (("conv2d_layer", 2, 8, 14, 12, 16, 3, 1, 2, "SAME"), 3, (2, 16, 7, 6), (8, 3, 1)),
        (("conv2d_ansor", [1, 3, 9, 9], [4, 3, 3, 3]), 3, (1, 4, 9, 9), (3, 3, 3)),
        (("conv3d_ansor", [1, 2, 5, 9, 9], [4, 2, 3, 3, 3]), 3, (1, 4, 5, 9, 9), (2, 3, 3, 3)),
        (("depthwise_conv2d_layer", 2, 8, 15, 15, 5, 5, 2, "VALID"), 3, (2, 8, 6, 6), (5, 5)),
        (("ansor_depthwise", [2, 12, 7, 7], [12, 1, 5, 5], "float32"), 3, (2, 3, 9, 35), (12, 1)),
        (("matmul_layer", 2, 3, 4), 2, (2, 4), (3,)),
        (("ansor_mm", 2, 3, 4, "float32"), 2, (2, 4), (3,)),
        (("batch_matmul_layer", 5, 6, 2, 3, 4), 2, (30, 2, 4), (3,)),
        (("pool_layer", "max", 1, 4, 8, 8, 3, 3, 2, "SAME"), 2, (1, 4, 4, 4), (3, 3)),
        (("ansor_pool2d", [1, 4, 7, 7], "float32"), 1, (1, 4, 4, 4), (1, 1)),
        (("reduction_layer", [2, 3, 4], [-1, 1], True), 1, (2, 1, 1), (3, 4)),
    ],
)
def test_workloads(imported, key, stage, shape, reduction):
    _, (stored,) = imported({"t4.log": record(key, [["SP", stage, 0, shape[0], [1], 1]])})
    found = computation(stored.workload).stages[stage]
    assert (found.shape, found.reduction) == (shape, reduction)


@pytest.mark.parametrize(
    "key",
    [
        '["conv","float16",[1,8,14,14],16,[3,3],[1,1],[[1,1],[1,1]],[1,1],2,["add","relu"]]',
        '["matmul","int8",[4],8,16,32,[]]',
        '["reduce","float32",[8,64],[1],false]',
    ],
)
def test_a_computations_own_key_is_kept(imported, key):
    (steps,) = candidates(key, 1)
    _, (stored,) = imported({"ansor-h200-sxm.log": record(json.loads(key), json.loads(steps))})
    assert (stored.workload, stored.schedule, stored.device.name) == (key, steps, "h200-sxm")


def test_spellings_of_one_padding_share_a_key(imported):
    pads = [(3, 1), (3, "SAME"), (1, 0), (1, "SAME"), (1, "VALID"), (3, 0)]
    log = "".join(record((*CONV[:6], k, k, 1, pad), [], time=i) for i, (k, pad) in enumerate(pads))
    _, records = imported({"t4.log": log})
    assert (len(records), len({record.workload for record in records})) == (6, 3)


@pytest.mark.parametrize(
    ("steps", "after"),
    [
        ([["CHW", 3, "local"], ["CA", 3, 4, 0], ["CHR", 2, "shared", [3]], ["AN", 5, 0, 5]], []),
        ([["CA", 3, 5, 0], ["CHR", 2, "shared", [3]], ["AN", 6, 0, 5]], ["add"]),
        ([["CI", 5], ["CA", 3, 6, 0], ["AN", 6, 0, 5]], ["add", "relu"]),
    ],
)
def test_the_steps_and_not_the_file_name_tell_what_is_fused(imported, steps, after):
    _, (stored,) = imported({"t4_add.log": record(CONV, steps)})
    assert json.loads(stored.workload)[-1] == after


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (record(error=7, costs=[1e10]), "run timeout"),
        (record(costs=[]), "a cost"),
        (record(costs=[float("nan")]), "a cost"),
        (record(("d7b65649a4dd54becea0a52aabbc5af5", 1, 1000)), "TenSet"),
        (record(("my_layer", 1)), "unknown workload 'my_layer'"),
        (record((*CONV[:8], [1, 1], [1, 1])), "its arguments"),
        (record((*CONV[:6], 99, 99, 1, 0)), "its arguments"),
        (record(("ansor_mm", 2, 3, 4, "float16")), "its arguments"),
        (record(("fft", "float32", [64])), "unknown workload 'fft'"),
        (record(("pointwise", "float32", [64, 64], ["gelu"])), "unknown workload 'pointwise'"),
        (record(("pool", "float32", False, [1, 1, 8, 8], [2, 2], [0, 0], [[0, 0], [0, 0]])), "unknown workload 'pool'"),
        (record(("pool", "float32", False, [1, 1, 8, 8], [2, 2], [1, 1], [[-1, 0], [0, 0]])), "its arguments"),
        (record(("matmul", "float16", [], 2, 3)), "its arguments"),
        (record(steps=[["XX", 1]]), "unknown kind of step"),
        (record(steps=[["SP", 1, 0, 64, [0], 1]]), "malformed SP"),
        (record(steps=[["AN", 1, "0", 5]]), "malformed AN"),
        (record(steps=[["CI", 1, 1]]), "malformed CI"),
        (record(steps=[["CI", 2]]), "do not fit"),
        (record(("relu_layer", 64, 32)), "do not fit"),
        (record(CONV, [["CA", 3, 4, 0], ["AN", 4, 0, 5]]), "do not fit"),
        (record(target="rocm -mcpu=gfx906"), "rocm gfx906 contradicts"),
        (record(target="cuda -arch=sm_80"), "sm_80 contradicts"),
        (record(target="llvm"), "llvm contradicts"),
        ('{"input": ["cuda", "conv2d", [], {}], "config": {}, "result": [[0.1], 0, 1, 1]}', "AutoTVM"),
        ('{"i": 1}', "not an Ansor record"),
        (record()[:70], "cut off"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_record_is_counted_and_the_rest_are_kept(imported, line, reason):
    report, records = imported({"t4.log": LOG + line})
    ((found, count),) = report["tables"][0]["reasons"].items()
    assert (latencies(records), count) == ([20, 40], 1)
    assert reason in found


@pytest.mark.parametrize("compression", ["", "gz", "xz"])
def test_a_truncated_archive_keeps_what_was_read(imported, compression):
    whole = tar({"a.csv": TABLE, "a.log": "".join(record(time=i**3) for i in range(600))}, compression)
    report, records = imported({"t4.tar": whole[: len(whole) * 2 // 3]})
    assert 200 < len(records) == report["records"] - 1 < 600
    assert [entry["reason"] for entry in report["damaged"]] == ["it is cut off"]


def test_damage_between_the_members_of_an_archive_is_reported(write, store, cli, refusal):
    whole = tar({"a.log": LOG, "b.log": record(time=9)})
    second = whole.index(b"b.log")
    broken = whole[:second] + b"x" + whole[second + 1 :]
    folder = write({"t4-cut.tar": whole[:second], "t4-broken.tar": broken, "t4.zip": zipped({"a": LOG})[:-30]})
    assert cli("import", folder, "--store", store).stderr.count("could not be read in full") == 3
    assert "Cannot read" in refusal("import", folder / "t4.zip", "--store", store)


@pytest.mark.parametrize(
    ("name", "target", "device"),
    [
        ("k80/Tesla_V100/x.log", "cuda", "v100-sxm2-16gb"),
        ("k80/v100/x.log", "cuda -arch=sm_37", "k80"),
        ("run_A100_PCIe_40GB.log", "cuda -arch=sm_80", "a100-pcie-40gb"),
        ("h100.log", "cuda -arch=sm_90a", "h100-sxm"),
        ("mi50-vs-v100.log", "rocm -mcpu=gfx906", "mi50"),
        ("a100/x.log", "llvm -mcpu=core-avx2", "cpu-8x256"),
    ],
)
def test_the_path_and_the_target_give_the_device(imported, name, target, device):
    report, (stored,) = imported({name: record(target=target)})
    assert report["tables"][0]["device"] == stored.device.name == device


def test_a_member_outranks_its_archive_and_the_option_outranks_both(imported):
    files = {"k80.tar": tar({"t4/a.log": record(), "b.log": record()})}
    assert [entry["device"] for entry in imported(files)[0]["tables"]] == ["t4", "k80"]
    assert [entry["device"] for entry in imported(files, "--device", "l4")[0]["tables"]] == ["l4"]


@pytest.mark.parametrize("name", ["x.log", "t400.log", "mi50.log", "k80-vs-t4.log"])
def test_a_device_is_never_guessed(write, store, refusal, name):
    assert "--device" in refusal("import", write({name: LOG}), "--store", store)


def test_a_nominal_cpu_is_stored_but_no_spec_can_be_one(imported, write, refusal, store):
    _, (stored,) = imported({"x.log": record(target="llvm")})
    assert (stored.device.vendor, stored.device.sm_count, stored.device.peak_tflops) == ("cpu", 8, {"fp32": 0.768})
    folder = write({"cpu.toml": (ROOT / "zoo/devices/t4.toml").read_text().replace('"nvidia"', '"cpu"')})
    assert "vendor is 'cpu'" in refusal("import", folder, "--store", store, "--device", folder / "cpu.toml")


@pytest.mark.parametrize(
    ("files", "path"),
    [
        (DATABASE, ""),
        (DATABASE, "db/database_workload.json"),
        (DATABASE, "db/database_tuning_record.json"),
        ({"db.tar": tar(DATABASE)}, ""),
        ({"db.zip": zipped(dict(reversed(DATABASE.items())))}, ""),
        ({"a_records.json.gz": gzip.compress(RECORDS.encode()), "a_workloads.txt": "# two\n" + WORKLOADS}, ""),
    ],
)
def test_a_database(imported, files, path):
    report, records = imported(files, "--device", "a100", path=path)
    assert (latencies(records), [entry["reasons"] for entry in report["tables"]]) == ([20, 40], [{"failed run": 1}])
    assert (records[0].format, records[0].workload) == ("metaschedule", "AAAAAAAAAAAAsecond")
    assert json.loads(records[0].schedule) == TRACE


def test_records_do_not_borrow_the_workloads_of_another_database(write, store, refusal):
    folder = write({"a100/database_tuning_record.json": RECORDS, "database_workload.json": WORKLOADS})
    assert "is not beside it" in refusal("import", folder, "--store", store)


def test_a_mixed_folder_gives_few_rows_and_warnings(imported, write, store, cli):
    logs = {f"roller/t4/{i}.log": record(time=i) + record(error=4) for i in range(30)}
    others = {"roller/t4/failed.log": record(error=4), "README.md": TABLE, "LICENSE": "MIT", "t.csv": TABLE}
    report, records = imported(logs | others | {"bennu/a100.tar": tar(DATABASE)})
    rows = [(entry["format"], entry["files"], entry["added"], entry["skipped"]) for entry in report["tables"]]
    assert (rows, report["records"]) == ([("metaschedule", 1, 2, 1), ("ansor", 31, 30, 31), ("table", 1, 1, 0)], 33)
    assert {record.source for record in records} == {"roller", "bennu"}
    result = cli("import", write({}), "--store", store)
    assert result.stderr.count("Warning") == 2
    assert "a100-sxm4-80gb" in result.stdout


def test_stored_schedules_stay_readable():
    assert unpack_text(bytes.fromhex("78bbc4e3e67c8b8685632c000e6a029e")) == '[["CI",1]]'


def test_importing_loads_neither_tvm_nor_torch(write, store):
    arguments = ["import", str(write(DATABASE | {"x.log": LOG})), "--store", str(store), "--device", "a100"]
    script = f"import sys, cdmpp.cli; cdmpp.cli.main({arguments}, standalone_mode=False); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Added 4 measurements" in output
    assert not {"tvm", "torch"} & set(output.split())


@needs_shared
def test_a_public_archive(cli_json, store):
    (entry,) = cli_json("import", SHARED / "data/schedules/bennu/ansor-x86.tar.xz", "--store", store)["tables"]
    assert (entry["device"], entry["added"], entry["skipped"]) == ("cpu-8x512", 6379, 21)
