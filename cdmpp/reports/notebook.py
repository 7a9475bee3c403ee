"""An estimate and a ranking as a notebook shows them."""

from cdmpp.output.html import html
from cdmpp.ranking.tables import rank_report
from cdmpp.reports.summary import estimate_report
from cdmpp.result import Estimate, Notice, Ranking, first_of_each_code

_KERNELS_SHOWN = 10


def estimate_html(result: Estimate) -> str:
    return html(estimate_report(result, _KERNELS_SHOWN), result.warnings)


def ranking_html(ranking: Ranking) -> str:
    own = first_of_each_code((row.model, x) for row in ranking for x in row.warnings if x.code != "does-not-fit")
    return html(rank_report(ranking), [*ranking.warnings, *(Notice("", f"{model}: {text}") for model, text in own)])
