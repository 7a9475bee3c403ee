import json
import subprocess
import sys

import pytest

from cdmpp.e2e.schedules.tuning_records import TuningRecord, read_record, read_records, without_trace

WORKLOADS = [b'["1","AAAA"]\n', b'["2","BB\n', b'["3","CCCC"]\n']
TRACE = [[["GetBlock", [], ["root", "main"], ["b0"]]], [[0, [4, 2]]]]
TARGET = {"kind": "cuda", "keys": ["cuda", "gpu"], "arch": "sm_80", "host": {"kind": "llvm"}}


def line(index=0, costs=(1e-5, 2), target=TARGET, trace=TRACE):
    return json.dumps([index, [trace, costs, target, [["TENSOR", "float32", [4]]]]], separators=(",", ":")).encode()


def test_a_record_holds_its_workload_as_stored():
    trace = '[[["GetBlock",[],["root","main"],["b0"]]],[[0,[4,2]]]]'
    assert list(read_records(WORKLOADS, [line(2)])) == [(1, TuningRecord("CCCC", trace, (1e-5, 2.0), TARGET))]


def test_files_that_went_through_an_editor():
    workloads = [b'\xef\xbb\xbf["1","AAAA"]\r\n', b"\r\n", b'["2","BBBB"]\r\n']
    records = read_records(workloads, [b"\xef\xbb\xbf" + line(0) + b"\r\n", b" \r\n", line(1)])
    assert [(number, record.definition) for number, record in records] == [(1, "AAAA"), (3, "BBBB")]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (line(costs=[1e10]), "failed run"),
        (line(costs=[1e-5, 10**400]), "failed run"),
        (line(costs=None), "never measured"),
        (line(costs=[]), "never measured"),
        (line(costs=[float("nan")]), "a cost is not a positive number"),
        (line(costs=[0]), "a cost is not a positive number"),
        (line(costs=["1"]), "a cost is not a positive number"),
        (line(1), "damaged workload"),
        (line(3), "unknown workload"),
        (line(-1), "unknown workload"),
        (line()[:-20], "cut off, or not JSON"),
        (b"\x80\x81", "cut off, or not JSON"),
        (b"[" * 100_000, "cut off, or not JSON"),
        (line(trace=None), "not a tuning record"),
        (b'{"i": [], "r": []}', "not a tuning record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_loses_only_itself(bad, reason):
    before, skipped, after = (record for _, record in read_records(WORKLOADS, [line(), bad, line()]))
    assert skipped == reason and before == after and isinstance(after, TuningRecord)


@pytest.mark.parametrize(("given", "read"), [(None, {}), ("cuda -arch=sm_70", {"kind": "cuda", "arch": "sm_70"})])
def test_other_forms_of_target(given, read):
    assert read_record(["AAAA"], line(target=given)).target == read


@pytest.mark.parametrize("trace", [TRACE, [TRACE[0], []], [[], []]])
def test_skimming_drops_the_trace_and_nothing_else(trace):
    whole = read_record(["AAAA"], line(trace=trace))
    assert read_record(["AAAA"], without_trace(line(trace=trace))) == whole._replace(trace="[[],[]]")
    spaced = json.dumps(json.loads(line(trace=trace))).encode()
    assert read_record(["AAAA"], without_trace(spaced)) == whole


def test_reading_a_database_needs_no_tvm():
    script = "import sys, cdmpp.e2e.schedules.database; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
