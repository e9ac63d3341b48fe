"""Every sink renders every report, and text stays text."""

import csv
import json
from xml.etree import ElementTree

import openpyxl
import pytest
from markdown_it import MarkdownIt

from gpuprobe import Finding, Report, Table, write_report
from gpuprobe.sinks import workbook

ESCAPED_CONTROLS = "bell\\x07 escape\\x1b[31m"


@pytest.fixture
def saved(report, tmp_path):
    write_report(report, tmp_path / "saved.json")
    return tmp_path / "saved.json"


@pytest.mark.parametrize("extension", ["json", "csv", "md", "xlsx", "xml", "html"])
def test_an_empty_report_renders(tmp_path, extension):
    write_report(Report("a/1"), tmp_path / f"r.{extension}")
    assert (tmp_path / f"r.{extension}").stat().st_size > 0


def test_console(cli, saved):
    out = cli("show", saved).stdout
    assert out.startswith("The answer is <b>here</b>.\n")
    assert "[bold red]markup[/bold red] :smile:" in out
    assert ESCAPED_CONTROLS in out
    assert "\x1b" not in out
    assert "First 20 of 250 rows" in out
    assert "3,221,225,472 (3 GiB)" in out
    assert "(20 ms at stake)" in out


def test_a_narrow_console_never_cuts_a_number(cli, saved, monkeypatch):
    monkeypatch.setenv("COLUMNS", "56")
    out = cli("show", saved).stdout
    assert "9223372036854775817" in out
    assert "10,800" in out
    assert "Too narrow for: fits, shape." in out


def test_the_console_leaves_out_a_blank_column_but_not_one_of_zeros(cli, tmp_path):
    table = Table({"op": ["a", "b"], "unseen": [None, None], "errors": [0, 0], "late": [None, 7]})
    write_report(Report("a/1", tables={"ops": table}), tmp_path / "r.json")
    lines = [line.split() for line in cli("show", tmp_path / "r.json").stdout.splitlines()]
    assert ["op", "errors", "late"] in lines
    assert ["b", "0", "7"] in lines


def test_csv_has_every_row_exactly(report, awkward, tmp_path):
    write_report(report, tmp_path / "r.csv")

    def rows(name):
        with open(tmp_path / name, newline="", encoding="utf-8") as stream:
            return list(csv.DictReader(stream))

    assert [row["name"] for row in rows("r.csv")] == awkward
    assert list(rows("r.csv")[1].values())[1:] == ["1200", "inf", str(2**63 + 1), "false", "[1, 2]"]
    assert len(rows("r.long.csv")) == 250
    assert rows("r.summary.csv")[0] == {"name": "digest", "value": "00ff"}
    assert rows("r.findings.csv")[1]["code"] == "run.raw_only"


def test_markdown_renders_as_the_same_text(report, awkward, tmp_path):
    write_report(report, tmp_path / "r.md")
    text = (tmp_path / "r.md").read_text()
    inline = [t for t in MarkdownIt().enable("table").parse(text) if t.type == "inline"]
    plain = {t.children[0].content for t in inline if [c.type for c in t.children] == ["text"]}
    assert plain >= {*awkward, ESCAPED_CONTROLS} - {awkward[2]}
    assert "First 100 of 250 rows" in text


def test_workbook(report, awkward, tmp_path):
    write_report(report, tmp_path / "r.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["r.xlsx"]
    book = openpyxl.load_workbook(tmp_path / "r.xlsx")
    assert book.sheetnames == ["about", "findings", "things", "long", "none", "checks"]
    sheet = book["things"]
    awkward[2] = ESCAPED_CONTROLS
    assert [(cell.value, cell.data_type) for cell in sheet["A"][1:]] == [(t, "s") for t in awkward]
    assert [cell.value for cell in sheet[3]][1:] == [1200, "inf", str(2**63 + 1), False, "[1, 2]"]
    assert sheet["C2"].value == 0.25
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", "A1:F11")
    assert sheet.column_dimensions["A"].width >= max(map(len, awkward))


def test_workbook_states_its_cuts(tmp_path, monkeypatch):
    assert workbook.MAX_ROWS == 2**20
    monkeypatch.setattr(workbook, "MAX_ROWS", 6)
    long_name = "a/very:long*sheet name that Excel would refuse"
    tables = {long_name: Table({"t": ["x" * 40000, "😀" * 20000, *"abcdef"]})}
    write_report(Report("a/1", tables=tables | {long_name + "!": Table({})}), tmp_path / "r.xlsx")
    first, second = openpyxl.load_workbook(tmp_path / "r.xlsx")
    assert first.title != second.title
    assert first["A2"].value.endswith("[cut from 40,000 characters]")
    assert all(len(first[c].value.encode("utf-16-le")) <= 2 * 32767 for c in ("A2", "A3"))
    assert first.max_row == 6
    assert first["A6"].value.startswith("First 4 of 8 rows")


def test_junit_fails_exactly_when_the_gate_does(cli, saved, tmp_path):
    def outcomes(*options):
        code = cli("show", saved, "--report", tmp_path / "r.xml", *options).code
        cases = ElementTree.parse(tmp_path / "r.xml").iter("testcase")
        return code, {case.get("name"): [child.tag for child in case] for case in cases}

    passing = {"fine": ["system-out"], "slow": ["skipped"], "unknown": ["skipped"]}
    assert outcomes() == (0, passing)
    assert outcomes("--fail-on", "warning") == (1, passing | {"slow": ["failure"]})
    assert outcomes("--fail-on", "run.raw_only") == (1, passing | {"run.raw_only": ["failure"]})


def test_github_summary_and_annotations(cli, tmp_path, monkeypatch):
    finding = Finding("a.b", "error", "50% bad\n::warning::x")
    wide = Table({f"c{n}": ["w" * 390] * 60 for n in range(100)})
    write_report(Report("a/1", tables={"t": wide}, findings=[finding]), tmp_path / "r.json")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    for _ in range(4):
        result = cli("show", tmp_path / "r.json", "--json")
    assert json.loads(result.stdout)["ok"] is False
    assert result.stderr == "::error title=a.b::50%25 bad%0A::warning::x\n"
    summary = (tmp_path / "summary.md").read_bytes()
    assert 900_000 < len(summary) <= 1024 * 1024
    assert summary.count(b"**Failed.**") >= 3
    assert b"cut to fit GitHub's limit" in summary
