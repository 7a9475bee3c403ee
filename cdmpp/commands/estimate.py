"""`cdmpp estimate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands import kinds
from cdmpp.commands.common import (
    device_option,
    dtype_option,
    format_option,
    report_option,
    setting_options,
    size_options,
    warn,
    without_torch,
)
from cdmpp.commands.completion import complete_model
from cdmpp.commands.explain import explanation_report
from cdmpp.commands.outputs import Output
from cdmpp.e2e.case import Case, case_of
from cdmpp.e2e.runtimes import runtime_for
from cdmpp.files.writing import write_text
from cdmpp.output.render import show
from cdmpp.ranking.deployments import fewest_gpus, usual_gpu_counts
from cdmpp.reports.summary import estimate_report
from cdmpp.result import Estimate

if TYPE_CHECKING:
    from cdmpp.estimating.model import OpenModel, Target


@click.command(short_help="Estimate one model on one device.")
@click.argument("model", shell_complete=complete_model)
@device_option
@size_options
@dtype_option
@setting_options
@click.option("--database", metavar="DIR", help="Take tvm's schedules from this MetaSchedule database.")
@click.option("--explain", metavar="KERNEL", help="Show the loop nest and compact AST of a kernel, or of a node.")
@click.option("--top", type=click.IntRange(0), default=10, metavar="N", help="Kernels to list.  [default: 10]")
@click.option(
    "--depth",
    type=click.IntRange(0),
    metavar="N",
    help="Levels of the tree of modules, with every module.  [default: 2, and only the larger ones]",
)
@report_option
@click.option(
    "--trace", type=Output(kinds.TRACE), metavar="FILE", help="Also write a Chrome trace, which Perfetto opens."
)
@format_option
def estimate(
    model: str, top: int, depth: int | None, report: Path | None, trace: Path | None, format_name: str, **options: Any
) -> None:
    """Estimate how long MODEL takes on a device.

    MODEL is a file (ONNX, Relay text, Relax JSON, or a Llama-style config.json), FILE.py:NAME for a function
    that returns a PyTorch module and its inputs, hf:ORG/NAME for a Hub model, or zoo:NAME with one of resnet18,
    resnet50, mobilenet_v2, bert_base, vit_b_16 and gpt2.
    """
    from cdmpp.estimating.model import OpenModel, target_of

    with without_torch():
        target = target_of(options["device"], runtime_for(options), options["predictor"], options["database"])
        opened, case = OpenModel(model), case_of(options)
        study = opened.run(target, case, strict=options["strict"]).study(options["explain"])
        result = study.estimate
        advice = _gpus_needed(opened, target, case, result)
    if report:
        from cdmpp.reports.pages import estimate_page

        write_text(report, estimate_page(study, estimate_report(result, 0, advice)))
    if trace:
        from cdmpp.reports.trace import chrome_trace

        write_text(trace, chrome_trace(result))
    show(explanation_report(result) if result.explanation else estimate_report(result, top, advice, depth), format_name)
    for notice in result.warnings:
        warn(f"{notice.message} {advice}" if advice and notice.code == "does-not-fit" else notice.message)


def _gpus_needed(opened: "OpenModel", target: "Target", case: Case, result: Estimate) -> str:
    """A sentence for a language model that does not fit, or else nothing."""
    if result.fits or result.ttft_ms is None:
        return ""
    estimates = {case.gpus: result}

    def on(gpus: int) -> Estimate:
        if gpus not in estimates:
            estimates[gpus] = opened.run(target, replace(case, gpus=gpus)).estimate(kernels=False)
        return estimates[gpus]

    gpus = fewest_gpus(on, [case.gpus, *(count for count in usual_gpu_counts(target.device) if count > case.gpus)])
    if estimates[gpus].fits:
        return f"It needs {gpus} GPUs (--gpus {gpus})."
    return f"Even {gpus} GPUs are too few." if gpus > case.gpus else ""
