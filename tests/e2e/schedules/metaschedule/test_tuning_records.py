import io
import json
import subprocess
import sys

import pytest

from cdmpp.e2e.schedules.metaschedule.tuning_records import TuningRecord, read_record, read_records, without_trace
from cdmpp.files.text import decode_lines

WORKLOADS = ['["1","AAAA"]\n', '["2","BB\n', '["3","CCCC"]\n']
TRACE = [[["GetBlock", [], ["root", "main"], ["b0"]]], [[0, [4, 2]]]]
TARGET = {"kind": "cuda", "keys": ["cuda", "gpu"], "arch": "sm_80", "host": {"kind": "llvm"}}


def line(index=0, costs=(1e-5, 2), target=TARGET, trace=TRACE):
    return json.dumps([index, [trace, costs, target, [["TENSOR", "float32", [4]]]]], separators=(",", ":"))


def test_a_record_holds_its_workload_as_stored():
    trace = '[[["GetBlock",[],["root","main"],["b0"]]],[[0,[4,2]]]]'
    assert list(read_records(WORKLOADS, [line(2)])) == [(1, TuningRecord("CCCC", trace, (1e-5, 2.0), TARGET))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_went_through_an_editor(encoding):
    texts = '["1","AAAA"]\r\n\r\n["2","BBBB"]\r\n', f"{line(0)}\r\n \r\n{line(1)}"
    records = read_records(*(decode_lines(io.BufferedReader(io.BytesIO(x.encode(encoding)))) for x in texts))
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
        ("\x80\x81", "cut off, or not JSON"),
        ("[" * 100_000, "cut off, or not JSON"),
        (line(trace=None), "not a tuning record"),
        ('{"i": [], "r": []}', "not a tuning record"),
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
    spaced = json.dumps(json.loads(line(trace=trace)))
    assert read_record(["AAAA"], without_trace(spaced)) == whole


def test_reading_a_database_needs_no_tvm():
    script = "import sys, cdmpp.e2e.schedules.metaschedule.database; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
