import csv
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len

from fednas.report.table_formats import Column, ReportTable, latex_text, one_line

TEXT = st.text("\\`*_[]()<>|&~$#!%^{}:-=\n\x1b ab", min_size=1, max_size=12)


def table(*rows, header=("Name", "Value")):
    columns = [Column(header[0], header[0]), *(Column(name, name, format) for name in header[1:])]
    return ReportTable(
        "t", "A table", [dict(zip(header, row, strict=True)) for row in rows], columns
    )


@settings(max_examples=50)
@given(TEXT)
def test_a_markdown_parser_finds_the_plain_text(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    cells = [t for t in parser.parse(table([text, "1"]).markdown()) if t.type == "inline"]
    assert [cell.content for cell in cells[3:]] == ["1"]
    assert {child.type for child in cells[2].children} <= {"text"}
    assert "".join(child.content for child in cells[2].children) == one_line(text).strip()


@settings(max_examples=50)
@given(TEXT)
def test_latex_holds_no_live_special_character(text):
    escapes = r"\\[&%$#_{}]|\\text(backslash|asciitilde|asciicircum|less|greater|bar)\{\}"
    rest = re.sub(escapes + r"|\{[][*`]?\}", " ", latex_text(text))
    assert not re.search(r"[][\\&%$#_{}~^<>|*\n]|--", rest)


def test_a_latex_table():
    assert table([r"[a]_\b", "1 ± 2"], ["ε 5%", "–"]).latex().splitlines()[1:] == [
        r"\gdef\FedNASCaption{A table.}%",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Name & Value \\",
        r"\midrule",
        r"{[}a{]}\_\textbackslash{}b & 1 $\pm$ 2 \\",
        r"$\varepsilon$ 5\% & -- \\",
        r"\bottomrule",
        r"\end{tabular}%",
    ]
    assert r"\begin{longtable}" in table(*[["a", "1"]] * 100).latex()


def test_csv_has_unrounded_numbers_and_no_formulas(tmp_path):
    records = [{"client": "=1+1", "score": 1 / 3}, {"client": 'a,"b"\nc', "more": -1}]
    ReportTable("t", "A table", records, [Column("client", "Client")]).write(tmp_path, "t")
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["client", "score", "more"],
            ["'=1+1", "0.3333333333333333", ""],
            ['a,"b"\nc', "", "-1"],
        ]


def test_a_narrow_terminal_gets_every_column_in_blocks():
    wide = table(["北京\x1b[2J", "1", "22", "333"], header=("Site", "First", "Second", "Third"))
    blocks = list(wide.text_blocks(24))
    assert blocks == [
        ["Site      First  Second", "北京 [2J      1      22"],
        ["Site      Third", "北京 [2J    333"],
    ]
    assert len({cell_len(line) for line in blocks[0]}) == 1
