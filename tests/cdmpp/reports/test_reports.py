import csv
import io
import json
import os
import shutil
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import cdmpp
from cdmpp.files.text import plain
from networks import HOSTILE, branches, mlp, save

MODEL = "=<i>a|b&amp;*c*.onnx"
COMMANDS = {
    "estimate": ("estimate", MODEL, "--device", "t4"),
    "diff": ("diff", "old.onnx", MODEL, "--device", "t4"),
    "rank": ("rank", MODEL, "--device", "t4,l4"),
    "check": ("check", MODEL, "--against", "old.onnx", "--device", "t4"),
}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CDMPP_TEST_TOOLS") == "required" else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def report(project, cli, browser):
    """Run a command and open its report, which may neither log a complaint nor load anything."""
    context, events = browser.new_context(offline=True), []

    def run(*args):
        assert (result := cli(*args, "--report", "report.html")).exit_code == 0, result.stderr
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request))
        page.goto((project / "report.html").as_uri())
        return page

    yield run
    context.close()
    assert events == []


@pytest.fixture
def hostile(project):
    save(mlp((256,) * 5), "old.onnx"), save(mlp((2048,) * 5, HOSTILE), MODEL)


def column(table, title):
    index = table.locator("th").all_inner_texts().index(title)
    return table.locator(f"tbody tr:visible td:nth-child({index + 1})").all_inner_texts()


def test_an_estimates_report_draws_every_kernel(report):
    page = report("estimate", "zoo:resnet18", "--device", "a100", "--streams", "2")
    result = cdmpp.estimate("zoo:resnet18", "a100", streams=2)
    assert page.locator(".lane").count() == 2
    assert page.locator(".kernel").count() == page.locator(".roofline circle").count() == len(result.kernels)
    assert page.locator(".kernel.critical").count() == sum(kernel.critical for kernel in result.kernels)
    lane, last = page.locator(".lane").first.bounding_box(), result.kernels[-1]
    box = page.locator(f".kernel[title^='{last.name}:']").bounding_box()
    assert (box["x"] - lane["x"]) / lane["width"] == pytest.approx(last.start_us / result.latency_ms / 1e3, abs=0.002)
    for part, first in ((".operators", "Conv"), (".layers", "layer4.")):
        rows = page.locator(f"{part} > .share, {part} > details > summary").all_inner_texts()
        assert rows[0].split()[0] == first
        assert sum(float(row.split()[-1].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.5)
    page.locator(".timeline input").fill("2")
    assert page.locator(".lane").first.bounding_box()["width"] == pytest.approx(4 * lane["width"], abs=1)


def test_the_table_sorts_by_number_and_filters(report):
    page = report("estimate", "zoo:resnet18", "--device", "jetson-nano")
    table = page.locator("table")
    for descending in (False, True):
        table.get_by_role("button", name="Start us").click()
        starts = [float(cell.replace(",", "")) for cell in column(table, "Start us")]
        assert starts == sorted(starts, reverse=descending) and max(starts) > 10_000
    page.get_by_label("Filter rows").fill("LAYER3.1")
    assert len(column(table, "Kernel")) == 2


def test_a_rankings_report_has_every_row_and_fits_a_phone(report):
    page = report("rank", "zoo:resnet18", "none.onnx", "--device", "t4,a100,h100")
    table = page.locator("table").first
    assert column(table, "Device")[:3] == ["h100-sxm", "a100-sxm4-80gb", "t4"]
    assert "does not exist" in column(table, "Reason")[-1]
    assert page.locator(".track").count() == page.locator(".timeline").count() == page.locator(".roofline").count() == 3
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_diffs_report_puts_both_models_on_one_scale(report):
    page = report(
        "diff", save(mlp(), "old.onnx"), save(mlp((1024, 1024, 1024, 1024, 8192)), "new.onnx"), "--device", "t4"
    )
    assert column(page.locator("table").first, "Layer") == ["fc3"]
    old, new = (page.locator(".timeline").nth(i).locator(".kernel").first.bounding_box()["width"] for i in (0, 1))
    assert old == pytest.approx(new, abs=0.1)


def test_a_decoder_has_a_timeline_for_each_phase(report):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 99,
    }
    Path("config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    page = report("estimate", "config.json", "--device", "t4", "--output-tokens", "9")
    assert page.locator(".timeline figcaption span:first-child").all_inner_texts() == ["prefill", "decode, run 8 times"]


@pytest.mark.parametrize("command", ["estimate", "diff", "rank"])
def test_names_stay_text_in_html(hostile, report, command):
    page = report(*COMMANDS[command])
    assert all(plain(name) in page.locator("body").text_content() for name in [*HOSTILE, MODEL])
    assert MODEL in page.title() and page.locator("script").count() == 1
    assert page.locator("img, a, h1 i, td *").count() == 0 and page.evaluate("window.hacked") is None


@pytest.mark.parametrize("command", COMMANDS)
def test_names_stay_text_in_the_other_formats(hostile, cli, command):
    names = [MODEL, *HOSTILE * (command != "rank")]
    printed = {form: cli(*COMMANDS[command], "--format", form).stdout for form in ("table", "csv", "markdown", "json")}
    assert all("\x1b" not in text for text in printed.values()) and MODEL in printed["table"]
    assert all(json.dumps(name)[1:-1] in printed["json"] for name in names)
    cells = [cell for row in csv.reader(io.StringIO(printed["csv"])) for cell in row]
    assert not any(cell.startswith(("=", "@")) for cell in cells) and f"'{MODEL}" in cells
    tokens = MarkdownIt("commonmark").enable("table").parse(printed["markdown"])
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} <= {"text", "softbreak", "strong_open", "strong_close"}
    assert all(any(plain(name) in token.content for token in inline) for name in names)


def test_names_stay_text_in_the_files_for_other_tools(hostile, cli):
    cli(*COMMANDS["check"], "--junit", "j.xml", "--benchmark-json", "b.json")
    case = ElementTree.parse("j.xml").find(".//testcase")
    assert MODEL in case.get("name") and all(plain(name) in case.find("failure").text for name in HOSTILE)
    assert "|" not in json.loads(Path("b.json").read_text())[0]["name"]
    cli(*COMMANDS["estimate"], "--trace", "t.json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["args"]["nodes"][0] for event in events if event["ph"] == "X"] == HOSTILE
    gate = "check", MODEL, "--device", "t4", "--baseline", "base.json", "--tolerance", "0%"
    assert (cli(*gate, "--update").exit_code, cli(*gate).exit_code) == (0, 0)


@pytest.mark.parametrize("device", ["a100", "cpu"])
def test_a_trace_has_a_track_for_each_unit_and_no_overlap_within_one(project, cli_json, device):
    data = cli_json("estimate", save(branches(), "m.onnx"), "--device", device, "--streams", "2", "--trace", "t.json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    assert [(x["name"], tracks[x["tid"]]) for x in slices] == [(x["name"], x["unit"]) for x in data["kernels"]]
    assert [x["dur"] for x in slices] == pytest.approx([x["latency_us"] for x in data["kernels"]], abs=0.002)
    for track in tracks:
        own = [(round(x["ts"] * 1e3), round(x["dur"] * 1e3)) for x in slices if x["tid"] == track]
        assert all(sum(first) <= second[0] for first, second in pairwise(own))


def test_points_above_the_roofline_are_explained(report):
    page = report("estimate", "zoo:mobilenet_v2", "--device", "l4", "--dtype", "fp16", "--batch", 8)
    above = page.locator(".roofline circle", has_text="Above the roof").count()
    assert above and f"Above the roof are {above} points, because part of the data is still in the cache" in " ".join(
        page.locator(".roofline figcaption").inner_text().split()
    )
