"""The README's pictures of a report and of a terminal summary: pictures.py STORE [RUN]."""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import TerminalTheme

from trainmark.cli.report import command as write_report
from trainmark.report.summary import print_summary
from trainmark.spec.command_line import reproducing
from trainmark.store import Store, read_result

IMAGES = Path(__file__).parents[1] / "docs" / "images"
MOST_BYTES, COLUMNS = 200_000, 100

_GROUND, _TEXT = (26, 32, 39), (230, 234, 239)
_RED, _GREEN, _YELLOW, _BLUE = (255, 159, 107), (95, 211, 174), (240, 195, 92), (108, 189, 238)
THEME = TerminalTheme(_GROUND, _TEXT, [_GROUND, _RED, _GREEN, _YELLOW, *[_BLUE] * 3, _TEXT])
TERMINAL = (
    '<meta charset="utf-8"><body style="color: {foreground}; background: {background}">'
    f'<pre style="width: {COLUMNS}ch; padding: 18px 22px; white-space: pre-wrap; '
    "font: 13px/1.5 'DejaVu Sans Mono', monospace\">{code}</pre>"
)


def summary_page(result):
    out = Console(file=io.StringIO(), record=True, width=COLUMNS, markup=False, highlight=False)
    out.print(f"$ {reproducing(result)}\n", style="blue")
    print_summary(out, result, Path("trainmark-results", result.id))
    return out.export_html(theme=THEME, code_format=TERMINAL, inline_styles=True)


def save(name, screenshot):
    image, file = Image.open(io.BytesIO(screenshot)).convert("RGB"), IMAGES / name
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        file, optimize=True
    )
    print(f"{file}: {file.stat().st_size / 1000:.0f} KB")
    assert file.stat().st_size < MOST_BYTES


def main(store, run="latest"):
    result = read_result(Store(store).find(run))
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_report(output=(file := Path(folder, "report.html")), results=store)
        flags = ["--disable-background-networking", "--disable-lcd-text"]
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=flags)
        size = {"width": 1200, "height": 1600}
        page = browser.new_page(offline=True, viewport=size, device_scale_factor=1.5)
        page.goto(f"{file.as_uri()}#run/{result.id}")
        chart = page.wait_for_selector(".chart[data-drawn]").bounding_box()
        clip = {"x": 0, "y": 0, "width": size["width"], "height": chart["y"] + chart["height"] + 24}
        save("report.png", page.screenshot(clip=clip))
        page.goto("about:blank")
        page.set_content(summary_page(result))
        save("summary.png", page.locator("pre").screenshot())


if __name__ == "__main__":
    main(*sys.argv[1:])
