"""The command, Markdown, notebooks, pandas and completion."""

import dataclasses
import json
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from support import cli

import trainmark
from trainmark import UsageError
from trainmark.cli.main import print_completion
from trainmark.cli.report import command
from trainmark.cli.results import show
from trainmark.core.result import Options
from trainmark.report.entries import entries_of, markdown
from trainmark.store.selection import StoredRun


def test_an_empty_store_is_named_and_nothing_is_written(store, tmp_path):
    done = cli("report", "--output", tmp_path / "report.html")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"There are no runs in {store}" in done.stderr
    assert not (tmp_path / "report.html").exists()


def test_runs_that_cannot_be_read_are_named_and_hide_no_others(add_run, store, tmp_path):
    whole, cut, newer, eventless, judged = (add_run() for _ in range(5))
    senseless = add_run(software={"framework": 7})
    (store / cut.id / "result.json").write_text('{"id": ')
    (store / newer.id / "result.json").write_text('{"schema_version": 2, "id": 7}')
    (store / eventless.id / "events.jsonl").write_text("\0\0\n")
    (store / judged.id / "verdicts.json").write_text('[{"verdict": 3}]')
    done = cli("report", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert printed["runs"] == [whole.id, eventless.id, judged.id]
    assert "needs a newer trainmark" in done.stderr
    page = (tmp_path / printed["output"]).read_text()
    for damaged in (cut, newer, eventless, judged, senseless):
        assert damaged.id in done.stderr
        assert damaged.id in page[: page.index("<script")]


def test_an_output_that_would_do_harm_or_cannot_be_written_is_refused(add_run, store, tmp_path):
    stored = store / add_run().id / "result.json"
    before = stored.read_bytes()
    for output in (tmp_path, stored, stored / "report.md"):
        with pytest.raises(UsageError, match=str(output)):
            command(output=output)
    assert stored.read_bytes() == before


def test_markdown_has_failures_first_and_keeps_text_as_text(add_run, capsys, tmp_path):
    label = "a|b *c* <script> [d](e) `f`\n# g &amp;"
    add_run(98765.0, status="invalid", error="The loss is nan.")
    good = add_run(1234.0, labels={"note": label + " @someone"})
    command(format="markdown")
    text = capsys.readouterr().out
    assert text.startswith("### trainmark: 2 runs, 1 not ok")
    assert text.index("The loss is nan.") < text.index("1,234 images/s ±1.0%")
    assert "98,765" not in text
    assert "@someone" not in text
    html = MarkdownIt().enable("table").render(text).replace("\u200b", "")
    assert html.count("<td") == 10
    assert "a|b *c* &lt;script&gt; [d](e) `f` # g &amp;amp;" in html
    command(good.id, output=tmp_path / "new" / "summary.md")
    assert (tmp_path / "new" / "summary.md").read_text().startswith("### trainmark: 1 run, all ok")


def test_markdown_fits_in_a_comment_and_keeps_the_failures(add_run):
    good = add_run()
    runs = [dataclasses.replace(good, status="failed", error="Oldest."), *[good] * 1000]
    text = markdown(entries_of([StoredRun(each, None) for each in runs], pytest.fail), [])
    assert len(text) < 65_536
    assert "Oldest." in text
    assert f"And {1000 - text.count('| ok |')} more" in text


def test_a_result_is_a_table_in_a_notebook(add_run):
    html = add_run(1234.0, spec={"model": "<script>"})._repr_html_()
    assert "<td>1,234 images/s</td>" in html
    assert "&lt;script&gt;" in html
    html = add_run(1234.0, status="invalid", error="The loss is nan.")._repr_html_()
    assert "not a valid result: The loss is nan." in html
    assert "<s>1,234 images/s</s>" in html


def test_a_monitored_block_is_a_table_in_a_notebook_too():
    code = "import trainmark\nwith trainmark.monitor('mine', quiet=True) as run: pass\n"
    code += "print(run.result._repr_html_())"
    assert "<strong>mine</strong>" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )


def test_options_of_the_wrong_type_or_none_at_all_can_still_be_shown(add_run, store, tmp_path):
    """The store checks only the options that `Options` declares."""
    keys = add_run().spec.keys() - set(Options.declared_fields)
    for benchmark in ("train", "input", "allreduce", "bandwidth", "matmul", "stencil2d", "hpcg"):
        for spec in (
            {},
            dict.fromkeys([*keys, "size", "sweeps"], "x"),
            dict.fromkeys(keys, ("x",)),
        ):
            result = add_run(benchmark=benchmark, software={"framework": "unheard of"})
            stored = result.to_dict() | {"spec": spec | {"preset": "tuned"}}
            (store / result.id / "result.json").write_text(json.dumps(stored))
            show(result.id)
    command(output=tmp_path / "report.html")


def test_stored_runs_go_into_pandas(add_run):
    add_run(10.0, labels={"build": "a"})
    add_run(20.0, status="invalid")
    frame = trainmark.to_pandas(trainmark.load())
    assert list(frame["status"]) == ["ok", "invalid"]
    assert frame["throughput"].sum() == 10.0
    assert [each.value("throughput") for each in trainmark.load("build=a")] == [10.0]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("rep", "report"),
        ("report --format m", "markdown"),
        ("run --batch", "--batch-size"),
        ("run --cache --batch", "--batch-size"),
        ("run allreduce --siz", "--size"),
        ("run --lars", "--lars-trust"),
        ("results sh", "show"),
    ],
)
def test_bash_completes(typed, offered, capsys):
    print_completion("bash")
    ask = f"COMP_WORDS=(trainmark {typed}); COMP_CWORD={len(typed.split())}; _trainmark"
    script = f'{capsys.readouterr().out}\n{ask}\necho "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [offered]
