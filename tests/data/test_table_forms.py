"""Tables as public datasets have them: bare ids, a column for each class, and workbooks."""

from datetime import datetime
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from fednas import api
from fednas.config import composed, quote_override
from fednas.config.settings import Settings
from fednas.data.labels.annotations import Entry
from fednas.data.table import Table
from fednas.errors import FedNASError
from tests.data.cases import loaded
from tests.data.samples import write, write_images, write_workbook
from tests.data.test_table import table

ONE_HOT = "path,male,cyst,Clear,solid\na,1,1.0,0.0,0.0\nb,1,0,TRUE,\nc,0,no,0,x\n"


def found(tmp_path, paths, **options):
    content = "path,label\n" + "".join(f"{path},x\n" for path in paths)
    entries = table(tmp_path, content, **options).read_entries()
    return [entry.source.relative_to(tmp_path).as_posix() for entry in entries]


@pytest.mark.parametrize(
    ("written", "files", "decoys", "options"),
    [
        (["a", "1.2.3"], ["a.JPG", "1.2.3.dcm"], ["a.txt", "masks/a.png"], {}),
        (["a", "b.png"], ["part1/a.png", "part2/deep/b.png"], [], {}),
        (["cat/1", "dog/1"], ["all/cat/1.png", "all/dog/1.png"], [], {}),
        (["C:\\old\\scans\\a.png", "/old/scans/b.png"], ["scans/a.png", "scans/b.png"], [], {}),
        (["a", "b"], ["scans/a.png", "scans/b.png"], ["masks/a.png"], {"images": "scans"}),
        (["a", "b"], ["scans/a.png", "scans/b.png"], ["masks/a.png"], {"ignore": "masks"}),
        (["a.png", "b.png"], ["a.png", "more/b.png"], [], {"images": [".", "more"]}),
    ],
)
def test_each_id_finds_its_one_file(tmp_path, written, files, decoys, options):
    write_images(tmp_path, *files, *decoys)
    assert found(tmp_path, written, **options) == files


@pytest.mark.parametrize(
    ("written", "files", "options", "message"),
    [
        (["a"], ["a.png", "a.jpg"], {}, "fit several files"),
        (["a"], ["scans/a.png", "masks/a.png"], {}, "fit several files"),
        (["a.png"], ["x/a.png", "y/a.png"], {"images": ["x", "y"]}, "fit several files"),
        (["a", "b"], ["a.png", "masks/b.png"], {"skip_bad": True}, "not where the table says"),
    ],
)
def test_a_file_that_is_in_doubt_is_never_taken(tmp_path, written, files, options, message):
    write_images(tmp_path, *files)
    with pytest.raises(FedNASError, match=rf"(?s){message}.*dataset\.images"):
        found(tmp_path, written, **options)


def test_images_beyond_the_tables_folder_are_asked_for_and_not_skipped(tmp_path):
    write_images(tmp_path, "scans/a.png", "scans/b.png", "lists/c.png")
    content = "path,label\na,x\nb,y\nc,x\n"
    with pytest.raises(FedNASError, match=r"dataset\.images") as refusal:
        table(tmp_path / "lists", content).read()
    assert "skip_bad" not in str(refusal.value)
    assert len(table(tmp_path / "lists", content, images=["../scans", "."]).read().train) == 3
    with pytest.raises(FedNASError, match="there is no folder"):
        table(tmp_path / "lists", content, images="absent").read()


def test_a_missing_image_takes_no_namesake_of_another_class_and_rows_can_be_ignored(tmp_path):
    write_images(tmp_path, "dog/1.png")
    assert found(tmp_path, ["cat/1.png", "dog/1.png"]) == ["cat/1.png", "dog/1.png"]
    assert found(tmp_path, ["cat/1.png", "dog/1.png"], ignore="cat") == ["dog/1.png"]


def test_a_column_for_each_class_is_advised_and_read(tmp_path):
    write_images(tmp_path, *"abc")
    with pytest.raises(FedNASError, match=r"dataset\.columns\.label=NAME.*a column for each class"):
        table(tmp_path, ONE_HOT).read()
    images = table(tmp_path, ONE_HOT, columns={"label": ["cyst", "clear", "solid"]}).load()
    assert [images.classes[label] for label in images.train.labels] == ["cyst", "Clear", "solid"]
    assert images.warnings == ()


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        ("path,a,b\n1,1,1\n", ["a", "b"], "several labels, 'a' and 'b'.*An image has one label"),
        ("path,a,b\n1,0,0\n", ["a", "b"], "no class is marked"),
        ("path,a,b\n1,1,-1\n", ["a", "b"], "'b' holds '-1', which is neither"),
        ("path,a,b\n1,1,0\n", ["a", "c"], "There is no column 'c'"),
        ("path,label\n1,a\n1,b\n", "label", "two labels.*An image has one label"),
    ],
)
def test_an_image_without_one_label_is_refused(tmp_path, content, label, message):
    with pytest.raises(FedNASError, match=f"(?s){message}"):
        table(tmp_path, content, columns={"label": label}).read_entries()


def test_lists_in_settings_stay_text(tmp_path):
    given = ["dataset.columns.label=[No Finding, 1e3,(a)]", "dataset.ignore=*_mask.png"]
    given.append(api._override("dataset.images", [tmp_path, "a,b"]))
    reader = Settings.checked(composed(["dataset=table", *given])).dataset
    assert reader.columns.label == ("No Finding", "1e3", "(a)")
    assert (reader.ignore, reader.images) == (("*_mask.png",), (str(tmp_path), "a,b"))
    assert quote_override("dataset.columns.label=[kg]") == "dataset.columns.label='[kg]'"
    assert quote_override("dataset.ignore=[],[a,b]", sweeping=True) == "dataset.ignore=[],['a','b']"


def workbook(tmp_path, sheets, **options):
    import openpyxl

    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        sheet["D4"].number_format = "000"
    book.save(tmp_path / "book.xlsx")
    return table(tmp_path, (tmp_path / "book.xlsx").read_bytes(), **options)


def test_a_workbook_reads_as_its_cells_are_shown(tmp_path):
    rows = [
        ["Scans of 2024"],
        [],
        [None, "Path", "Label", "client", "group"],
        [None, "a.png", 1.0, 7, datetime(2024, 3, 1)],
        [],
        [None, 12, True, "007", 2.5],
    ]
    write_images(tmp_path, "a.png", "12.png")
    assert workbook(tmp_path, {"Notes": [["Read me"]], "Scans": rows}).read_entries() == [
        Entry(tmp_path / "a.png", "1", "007", "2024-03-01"),
        Entry(tmp_path / "12.png", "TRUE", "007", "2.5"),
    ]
    with pytest.raises(FedNASError, match="row 7: the label is empty"):
        workbook(tmp_path, {"Scans": [*rows, [None, "c.png", None, "a", "b"]]}).read_entries()


def edited(tmp_path, edit=None, old=b"", new=b"", **options):
    """A small workbook, changed through openpyxl or in its sheet's XML."""
    rows = [["path", "label", "group", "note"], ["a", "x", "p"], ["b", "y"], ["c", "y"]]
    with ZipFile(write_workbook(tmp_path / "first.xlsx", rows, edit)) as first:
        parts = {name: first.read(name) for name in first.namelist()}
    with ZipFile(tmp_path / "book.xlsx", "w", ZIP_DEFLATED) as book:
        for name, part in parts.items():
            book.writestr(name, part.replace(old, new) if "worksheets" in name else part)
    return table(tmp_path, (tmp_path / "book.xlsx").read_bytes(), **options).read_entries()


def test_errors_and_formulas_without_a_value_are_refused_by_row(tmp_path):
    with pytest.raises(FedNASError, match=r"row 4: the label is #N/A.*\n  row 7: the label"):
        loaded("excel_errors", tmp_path / "data")
    with pytest.raises(FedNASError, match=r"row 3: the group .*a formula whose value was never"):
        edited(tmp_path, lambda sheet: sheet.cell(3, 3, "=C2"))
    assert len(edited(tmp_path, lambda sheet: sheet.cell(3, 4, "=1/0"))) == 3  # a column not in use
    saved = b'<c r="C3" t="str"><f>C2</f><v>p</v></c></row><row r="4"'
    assert edited(tmp_path, old=b'</row><row r="4"', new=saved)[1].group == "p"


def test_a_merged_range_gives_its_value_to_each_row(tmp_path):
    entries = edited(tmp_path, lambda sheet: sheet.merge_cells("C2:C3"))
    assert [entry.group for entry in entries] == ["p", "p", ""]


def test_far_cells_and_rows_cost_nothing_and_millions_of_rows_are_refused(tmp_path):
    assert len(edited(tmp_path, lambda sheet: sheet.cell(1, 16384, "stray"))) == 3
    with pytest.raises(FedNASError, match="row 3: it has 5 cells"):
        edited(tmp_path, lambda sheet: sheet.cell(3, 16384, "stray"))
    assert len(edited(tmp_path, old=b'<row r="4"', new=b'<row r="4000000000"')) == 3
    with pytest.raises(FedNASError, match="may have 300,000 rows"):
        edited(tmp_path, old=b"</sheetData>", new=b"<row/>" * 2_000_000 + b"</sheetData>")


def test_a_setting_for_the_other_kind_of_table_is_refused(tmp_path):
    with pytest.raises(FedNASError, match=r"dataset\.encoding is not for"):
        edited(tmp_path, encoding="cp1251")
    with pytest.raises(FedNASError, match=r"dataset\.sheet is not for"):
        table(tmp_path, ONE_HOT, sheet="North").read_entries()


def test_a_second_sheet_is_never_left_out_unasked(tmp_path):
    sheets = {name: [["path", "label"], ["a.png", name]] for name in ("North", "South")}
    with pytest.raises(FedNASError, match=r"\['North', 'South'\] with dataset\.sheet"):
        workbook(tmp_path, sheets).read_entries()
    assert workbook(tmp_path, sheets, sheet="south").read_entries()[0].label == "South"
    with pytest.raises(FedNASError, match="no such table"):
        workbook(tmp_path, sheets, sheet="East").read_entries()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_a_short_table_full_of_accents_is_read(tmp_path, encoding):
    content = 'path,label\n0,"é|é;é=é"\n1,ééé.,\n'.encode(encoding)
    assert [entry.label for entry in table(tmp_path, content).read_entries()] == ["é|é;é=é", "ééé."]


@pytest.mark.parametrize(
    "address",
    [
        "/data/local-files/?d=scans%5Cx%20{}%2B.png",
        "/data/local-files/?d=home/ada/study/scans/x%20{}+.png",
        "http://localhost:8080/data/local-files/?d=scans/x%20{}%2B.png",
        "s3://bucket/scans/x%20{}%2B.png?signature=1",
        "scans/x%20{}+.png",
    ],
)
def test_a_web_address_finds_its_file_and_a_literal_name_comes_first(tmp_path, address):
    names = ["scans/x 0+.png", "scans/x 1+.png", "scans/y%20z.png"]
    root = write_images(tmp_path / "data", *names, "scans/y z.png")
    rows = ["path,label", f"{address.format(0)},a", f"{address.format(1)},b", f"{names[2]},b"]
    export = write(root / "export.csv", "\n".join(rows))
    for folders in ([], ["scans"]):
        images = Table(name="table", root=str(export), image_size=8, images=folders).load()
        assert images.names.tolist() == names
