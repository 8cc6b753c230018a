"""A Result as a table in a notebook."""

from trainmark.core.result import Result
from trainmark.report.figures import doubts_of, metric_rows
from trainmark.report.titles import where, work


def render_table(result: Result) -> str:
    from trainmark.report.html.templating import render  # it loads Jinja2

    return render(
        "notebook.html",
        result=result,
        work=work(result),
        where=where(result),
        rows=metric_rows(result),
        remarks=filter(None, [*doubts_of(result), result.diagnosis.advice]),
    )
