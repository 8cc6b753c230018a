"""The page, in a real browser."""

import pytest

from trainmark import Metric
from trainmark.cli.report import command
from trainmark.store import write_verdicts

MARKUP = '<script>window.ran=1</script><img src=x onerror="window.ran=1"><b>&amp;</b><!--'
CHARTS = "[...document.querySelectorAll('.chart')]"


@pytest.fixture
def open_report(browser, tmp_path):
    """Any message on the console, or request for anything but the file, fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1300, "height": 2400})
    page, file, stderr = context.new_page(), tmp_path / "report.html", []
    page.on("console", lambda message: stderr.append(message.text))
    page.on("pageerror", lambda error: stderr.append(error.stack))
    page.on("request", lambda r: r.url == file.as_uri() or stderr.append(r.url))

    def open_report():
        command(output=file)
        page.goto(file.as_uri())
        page.wait_for_selector("#view > *")
        return page

    yield open_report
    context.close()
    assert stderr == []


def visit(page, address):
    """The traces and layout of each chart there."""
    page.evaluate("address => { location.hash = address }", address)
    page.wait_for_selector(f"#view[data-name={address.split('/')[0]}]")
    return charts(page)


def charts(page):
    page.wait_for_selector(".chart:not([data-drawn])", state="detached")
    return page.evaluate(f"{CHARTS}.map(({{data, layout}}) => ({{data, layout}}))")


def listed(page):
    return page.eval_on_selector_all("#runs tbody tr", "rows => rows.map(r => r.dataset.run)")


def axis_titles(chart):
    return [axis["title"]["text"] for name, axis in chart["layout"].items() if "axis" in name]


def test_a_run_shows_its_main_figure_its_commit_and_its_peak(open_report, add_run):
    no_rate = {"throughput": Metric(None, "images/s"), "time_to_train": Metric(5400.0, "s")}
    add_run(metrics=no_rate)
    run = add_run(
        metrics={"mfu": Metric(0.495, "fraction", "higher", 0.479, 0.511, "within_run")},
        diagnosis={"peak": {"value": 80.0, "unit": "GFLOP/s", "measured": "2026-03-04T05:06:07Z"}},
        source={"commit": "0123456789abcdef", "branch": "main", "dirty": True},
        model={"loss": "cross-entropy"},
    )
    page = open_report()
    assert "time to train 5,400 s" in page.inner_text("#runs")
    assert page.text_content("th.figure") == "Result"
    visit(page, f"run/{run.id}")
    text = page.text_content("#view")
    commit = "commit 0123456789ab on main with uncommitted changes"
    for each in (
        commit,
        "47.9% to 51.1%",
        "80.0 GFLOP/s",
        "covers only the 40 steps",
        "cross-entropy",
    ):
        assert each in text


def test_the_overview_puts_trouble_first_and_sorts_and_filters(open_report, add_run, store):
    broken = add_run(98765.0, status="invalid", error="The loss is nan.")
    slower = add_run(50.0)
    doubted = add_run(70.0, diagnosis={"doubts": [{"kind": "drift", "text": "Not steady."}]})
    on_jax = add_run(200.0, spec={"framework": "jax"}, labels={"build": "Nightly"})
    verdict = {"gate": "floor", "metric": "throughput", "verdict": "fail", "reason": "Below 60."}
    write_verdicts(store / slower.id, [verdict])
    page = open_report()
    assert listed(page) == [broken.id, slower.id, doubted.id, on_jax.id]
    text = page.inner_text("#runs")
    assert all(each in text for each in ("The loss is nan.", "Below 60.", "Not steady."))
    assert "98,765" not in text

    page.click("th.figure button")
    assert listed(page) == [on_jax.id, doubted.id, slower.id, broken.id]
    page.click("th.figure button")
    assert listed(page) == [slower.id, doubted.id, on_jax.id, broken.id]
    page.fill("[type=search]", "lenet build=nightly")
    assert listed(page) == [on_jax.id]
    page.select_option("[name=status]", "invalid")
    assert "No run matches" in page.inner_text("#view")
    page.fill("[type=search]", "")
    assert listed(page) == [broken.id]

    assert visit(page, "compare") == []
    page.select_option("[name=status]", "")
    assert [chart["data"][0]["x"] for chart in charts(page)] == [[200, 70]]
    visit(page, f"run/{broken.id}")
    assert "Not a valid result (invalid)" in page.inner_text("#view")
    assert page.locator(".tile").count() == 0
    figure = page.get_by_text("98,765 images/s")
    assert figure.evaluate("cell => getComputedStyle(cell).textDecorationLine") == "line-through"


def test_a_run_has_its_curves_on_one_axis_and_can_be_overlaid(open_report, add_run, real_run):
    time = {"input_wait": 0.38, "copy": None, "compute": None, "checkpoints": 0.0}
    first = add_run(diagnosis={"time": time, "advice": "`--cache` should help."})
    second = add_run(spec={"batch_size": 8})
    page = open_report()
    (timeline,) = visit(page, f"run/{first.id}")
    assert axis_titles(timeline) == [
        *("Time since the start (s)", "Step time (ms)", "Loss", "Accuracy (%)"),
        *("CPU (cores)", "Memory (MiB)"),
    ]
    steps, losses = timeline["data"][-4:-2]
    assert losses["y"][-1] == pytest.approx(real_run[0].value("loss"), rel=1e-3)
    shaded = [shape for shape in timeline["layout"]["shapes"] if shape["name"] == "warmup"]
    inside = [x for x in steps["x"] if any(each["x0"] <= x <= each["x1"] for each in shaded)]
    assert (len(inside), len(steps["x"])) == (5, 45)
    text = " ".join(page.inner_text("#view").split())
    assert "copy + compute (not measured separately) 62.0% input wait 38.0%" in text
    assert "--cache should help." in text
    assert page.inner_text("#command").startswith("trainmark run --model lenet --batch-size 4")
    assert first.software["numpy"] in page.text_content("#view")

    visit(page, "overview")
    for box in page.locator("#runs input").all():
        box.check()
    page.click("#overlay")
    page.wait_for_selector("#view[data-name=overlay]")
    assert len(charts(page)[0]["data"]) == 2 * len(timeline["data"])
    text = " ".join(page.inner_text("#view").split())
    assert "These runs do different work" in text
    assert f"spec.batch_size {second.spec['batch_size']} 4" in text


def test_scaling_bandwidth_and_history(open_report, add_run):
    for index in range(24):
        version = {"framework_version": "2.9.0" if index < 12 else "2.10.0"}
        add_run((100.0 if index < 12 else 80.0) + index % 3 / 2, software=version)
    add_run(240.0, spec={"devices": 4, "learning_rate": 0.5}, software=version)
    for size in (1024, 2**20):
        bus = {"bus_bandwidth": Metric(size / 1e6, "GB/s", "higher")}
        spec = {"size": [size], "devices": 2}
        add_run(1.0, "GB/s", benchmark="allreduce", spec=spec, metrics=bus)
    page = open_report()
    (scaling,) = visit(page, "scaling")
    assert [(line["x"], line["y"]) for line in scaling["data"]] == [
        ([1, 4], [81, 324]),
        ([1, 4], [81, 240]),
    ]
    assert "74.1%" in page.inner_text("#view")
    (bandwidth,) = visit(page, "bandwidth")
    assert bandwidth["data"][0]["y"] == [1024 / 1e6, 2**20 / 1e6]
    assert axis_titles(bandwidth) == ["Size (bytes)", "Bandwidth (GB/s)"]
    (history,) = visit(page, "history")
    assert [shape["x0"][:13] for shape in history["layout"]["shapes"]] == ["2026-03-01T12"]
    assert "2.9.0 → 2.10.0" in page.inner_text("#view")


def test_users_text_stays_text_in_both_themes_and_on_a_phone(open_report, add_run, store):
    odd = {"labels": {MARKUP: MARKUP + "\udc80"}, "spec": {"model": MARKUP}, "notes": [MARKUP]}
    first = add_run(**odd, machine={"cpu_model": MARKUP})
    second = add_run(**odd)
    add_run(**odd)
    (store / "<b>").mkdir()
    (store / "<b>" / "result.json").write_text("{")
    page = open_report()
    assert "<b>/result.json" in page.inner_text("#problems")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("[data-theme=dark]")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    visit(page, "compare")
    assert "<script>window.ran=1</script>" in page.text_content(".chart")
    page.set_viewport_size({"width": 380, "height": 2400})
    runs = (f"run/{first.id}", f"overlay/{first.id}/{second.id}")
    for address in ("overview", "compare", "history", *runs):
        visit(page, address)
        assert MARKUP in page.inner_text("#view")
        assert page.locator("main b, main img, main script").count() == 0
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 380]
