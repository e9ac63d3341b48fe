"""The HTML page, in a real Chromium."""

import shutil

import numpy as np
import pytest

from gpuprobe import Chart, Report, Series, Table, write_report
from gpuprobe.sinks.page.charts import drawable

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a report's page with all its charts drawn. Errors and requests fail the test."""
    problems = []

    def open_page(report, scheme="light"):
        write_report(report, tmp_path / "r.html")
        assert (tmp_path / "r.html").stat().st_size < 5_000_000
        page = browser.new_page(color_scheme=scheme)
        page.set_default_timeout(180_000)
        page.on("console", lambda m: m.type == "error" and problems.append(m.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda r: r.url.endswith("/r.html") or problems.append(r.url))
        page.goto((tmp_path / "r.html").as_uri())
        for plot in page.locator(".card > .plot").all():
            plot.scroll_into_view_if_needed()
            plot.and_(page.locator("[data-drawn]")).wait_for()
        return page

    yield open_page
    assert problems == []


def test_names_stay_text_and_findings_come_first(open_page, report, awkward):
    page = open_page(report, "dark")
    assert page.evaluate("window.hacked") is None
    assert page.locator("section").first.get_attribute("id") == "findings"
    assert awkward[3] in page.locator(".finding").first.inner_text()
    assert page.locator("td").get_by_text(awkward[4], exact=True).count() == 1
    assert page.locator("td").get_by_text(str(2**63 + 1)).count() == 1
    assert page.locator("[data-drawn]").count() == 5
    for chart in (2, 3, 4):
        assert awkward[3] in page.locator(".card > .plot").nth(chart).text_content()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 24)"


def test_tables_sort_search_and_page(open_page, report):
    report.charts = []
    card = open_page(report).locator("#tables .card").nth(1)
    first = card.locator("td").first
    card.get_by_role("button", name="Next").click()
    assert first.inner_text() == "15"
    card.locator("th button").click()
    assert first.inner_text() == "249"
    card.get_by_role("searchbox").fill("11")
    assert card.locator("td").all_inner_texts()[:3] == ["211", "119", "118"]


def test_a_huge_report_fits_and_says_what_it_cut(open_page):
    n = np.arange(200_000)
    report = Report(
        "a/1",
        tables={f"t{i}": Table({"name": [f"{k:0200}" for k in range(20_000)]}) for i in range(4)},
        charts=[
            Chart("line", "Memory", [Series("bytes", n, n % 977)]),
            Chart("heatmap", "Traffic", [Series(str(r), n[:512], n[:512] + r) for r in range(512)]),
            Chart("flame", "Stacks", [Series("", [f"m;{k % 90};{k}" for k in n[:9000]], n[:9000])]),
        ],
    )
    text = open_page(report).inner_text("main")
    for said in ("of 20,000 rows", "Thinned", "the largest of", "of 9,091 frames"):
        assert said in text


def test_thinning_keeps_the_peak():
    y = [1.0] * 100_000
    y[54_321] = 99.0
    (series,) = drawable(Chart("line", "", [Series("a", range(100_000), y)]), 1)["series"]
    assert len(series.x) < 10_000
    assert series.x[series.y.index(99.0)] == 54_321


def test_brief_columns_come_first_and_a_note_keeps_its_lines(open_page):
    table = Table({"long": ["x"], "time_us": [7]}, note="one\ntwo", brief=["time_us"])
    card = open_page(Report("a/1", tables={"t": table})).locator("#tables .card").first
    assert card.locator("td").all_inner_texts() == ["7", "x"]
    assert card.locator(".note").last.inner_text() == "one\ntwo"
