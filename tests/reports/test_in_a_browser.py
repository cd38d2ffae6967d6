"""The page as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from sparsecheck.spec.operators import OPERATORS
from support.cli import run
from support.runs import Noisy, faulty, record_line, record_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"
MEASURE = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const isCut = text => {
    const inner = box(text), outer = box(text.closest("svg"));
    return inner.left < outer.left - 1 || inner.right > outer.right + 1
      || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
  };
  document.title = JSON.stringify({
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    headline: [all("h1")[0].textContent, box(all("h1")[0]).bottom < 200],
    plots: all("svg").filter(svg => box(svg).width > 250 && box(svg).height > 90).length,
    isUnstretched: Math.max(...all("svg").map(svg => box(svg).width)) < 420,
    hiddenCells: all(".cell")
      .filter(cell => !(box(cell).width > 0 && box(cell).right <= innerWidth)).length,
    opened: all(".detail-of .body")
      .filter(body => body.checkVisibility()).map(body => body.parentNode.id),
    cutLabels: all("svg text").filter(isCut).map(text => text.textContent),
    deadLinks: all("a").filter(link => !document.querySelector(link.hash)).length,
    fetched: performance.getEntriesByType("resource").length,
  });
})</script>"""


@pytest.mark.browser
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
@pytest.mark.parametrize("width", [500, 1280])
@pytest.mark.parametrize("ops", [1, len(OPERATORS)])
def test_the_page_fits_and_draws_every_plot_offline(width, ops, tmp_path):
    record_run(Path("out"), faulty(), "kernels/" + "a_very_long_name_" * 8 + ".py:nsa")
    record_run(Path("out"), Noisy(), "right")
    for op in list(OPERATORS)[:ops]:
        record_line(Path("out"), "torch", op=op)
    record_line(Path("out"), "test_mine.py::test_" + "a_long_name_" * 9)
    run("report", "out")
    page = tmp_path / "measured.html"
    page.write_text(Path("out/report.html").read_text().replace("</body>", f"{MEASURE}</body>"))
    options = "--headless", "--disable-gpu", "--disable-component-update", *QUIET
    options += ("--no-sandbox",) * (os.geteuid() == 0)
    options += f"--user-data-dir={tmp_path / 'profile'}", f"--window-size={width},900"
    dom = subprocess.check_output(
        [CHROMIUM, *options, "--dump-dom", f"{page.as_uri()}#detail-3"],
        timeout=120,
        stderr=subprocess.DEVNULL,
    )
    assert json.loads(html.unescape(re.search("<title>(.*)</title>", dom.decode())[1])) == {
        "overflow": 0,
        "headline": [f"1 finding in 1 of {2 + ops} kernels", True],
        "plots": 10,
        "isUnstretched": True,
        "hiddenCells": 0,
        "opened": ["detail-1", "detail-3"],  # the failing one, and the one linked to
        "cutLabels": [],
        "deadLinks": 0,
        "fetched": 0,
    }
