import csv
import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.folder import Folder
from fednas.data.labels.annotations import Entry
from fednas.data.listing import sheet
from fednas.data.table import Table
from fednas.errors import FedNASError
from tests.data.samples import write, write_images

CLEAN = """\
path,label,client,group,split
scans/a.png,NA,007,1e3,train
scans/b.png,01,Zürich,1000,train
scans/ü.png,1,007,None,test
"""
SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16 unmarked, padded": CLEAN.encode("utf-16-le") + bytes(4),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": '"Scans, 2024,,,,\n,,,,\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("path,label", " Path,LABEL "),
    "backslashes": CLEAN.replace("scans/", ".\\scans\\"),
    "path case": CLEAN.replace("scans/a.png", "Scans/A.PNG"),
    "split names": CLEAN.replace("train", "Training"),
    "loose accents": CLEAN.replace("ü", "u\u0308"),
    "two files joined": CLEAN + "\ufeff" + CLEAN,
}


def table(tmp_path, content, **options):
    path = write(tmp_path / "labels.csv", content)
    return Table(name="table", root=str(path), image_size=8, **options)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_as_spreadsheets_save_it_reads_like_a_clean_one(tmp_path, form):
    scans = write_images(tmp_path / "scans", "a.png", "b.png", "ü.png")
    assert table(tmp_path, SAVED_AS[form]).read_entries() == [
        Entry(scans / "a.png", "NA", "007", "1e3", "train"),
        Entry(scans / "b.png", "01", "Zürich", "1000", "train"),
        Entry(scans / "ü.png", "1", "007", "None", "test"),
    ]


def test_a_table_in_any_order_equals_the_folders_that_it_lists(tmp_path):
    names = ["B/y/1.png", "A/y/1.png", "B/x/1.png"]
    root = write_images(tmp_path / "data", *names)
    rows = "".join(f"{name[2]},{root / name},{name[0]}\n" for name in names)
    listed = table(tmp_path, "label,path,client\n" + rows).read()
    assert listed.fingerprint() == Folder(root=str(root), image_size=8).read().fingerprint()


def test_groups_and_splits_reach_the_image_set(tmp_path):
    write_images(tmp_path / "scans", "a.png", "b.png", "ü.png")
    images = table(tmp_path, CLEAN.replace(",1,", ",01,")).read()
    assert images.classes == ("01", "NA")
    assert images.groups.tolist() == ["1e3", "1000", "None"]
    assert (images.train.rows.tolist(), images.test.rows.tolist()) == ([0, 1], [2])


def test_columns_are_found_by_what_they_say_and_can_be_chosen(tmp_path, messages):
    content = "path,Finding,Patient ID,split,Is Test,client\na.png,x,p1,2019,yes,\n"

    def entry(**columns):
        return table(tmp_path, content, columns={"label": "finding"} | columns).read_entries()[0][
            1:
        ]

    assert entry(split=None) == ("x", "", "p1", "")
    assert "The group is 'Patient ID'. To ignore it, set dataset.columns.group=null" in messages[0]
    assert entry(split="is_test", group=None) == ("x", "", "", "test")
    with pytest.raises(FedNASError, match="no column 'site'"):
        entry(client="site")


def test_a_path_may_be_a_pattern_of_several_columns(tmp_path):
    names = [f"patches/s{n // 2}/{96 * n}_0.png" for n in range(4)]
    write_images(tmp_path, *names)
    rows = "slide,x,y,label\n" + "".join(f"s{n // 2},{96 * n},0,{n % 2}\n" for n in range(4))
    given = ["dataset=table", "dataset.columns.path=patches/{slide}/{x}_{y}.png"]
    columns = Settings.checked(composed(given)).dataset.columns
    entries = table(tmp_path, rows, columns=columns).read_entries()
    assert [entry.source for entry in entries] == [tmp_path / name for name in names]
    with pytest.raises(FedNASError, match="row 6: the path is empty"):
        table(tmp_path, rows + "s1,,0,1", columns=columns).read_entries()
    with pytest.raises(FedNASError, match="no column 'z'"):
        table(tmp_path, rows, columns={"path": "{x}/{z}"}).read_entries()


def test_another_code_page_is_a_setting(tmp_path):
    content = "path,label\na.png,кот\n"
    for encoding in ("cp1251", "utf-16"):  # a byte-order mark goes first
        assert (
            table(tmp_path, content.encode(encoding), encoding="cp1251").read_entries()[0].label
            == "кот"
        )
    with pytest.raises(ValueError, match="is no encoding"):
        table(tmp_path, content, encoding="russian")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows below its header"),
        ("Scans\nfile;label\na;x\n", r"There is no column 'path' among \['file', 'label'\]"),
        ("path,label,Label\na,x,y\n", "2 columns are called 'label'"),
        ("path,label\na,x\n\nb,\n,y\n", r"row 4: the label is empty.\n  row 5: the path is empty"),
        ("path,label\na,x\nb,mild, left\n", "row 3: it has 3 cells, and the header has 2"),
        ("path,label,client\na,x,p\nb,x\n", "row 3: the client is empty"),
        ("path,label,group\na,x,#REF!\n", "row 2: the group is #REF!"),
        ("path,label,split\na,x,holdout\n", "row 2: the split 'holdout' is not"),
        ("path,label\na,x\n./a,y\n", "row 3: .*a has two labels, 'y' here and 'x' in row 2"),
        ("path,label,split\na,x,train\na,x,test\n", "row 3: .*a has two splits"),
        ('path,label,note\na,x,\nb,y,"open\nc,x,\n', "row 3: a quotation mark"),
        ("path,label\na,кот\n".encode("utf-16-le"), "row 2: .*control character"),
        ("path,label\na,ü\n".encode() + b"b,\xfc\n", "may be one or several"),
        ("path,label,is_test\na,x,0\nb,y,?\n", r"used:\n  row 3: the split '\?' is not"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
        (b"\xd0\xcf\x11\xe0", "no .xlsx workbook"),
        ("path,label,group,split\na,x,p,train\nb,y,p,test\n", "'p' is in test and train"),
        ("path,label\na,x\nb,y\n", r"(?s)2 of the 2 images.*a: it is missing.*b: it is missing"),
    ],
)
def test_an_ambiguous_table_is_refused_by_row_and_cause(tmp_path, content, message):
    with pytest.raises(FedNASError, match=message):
        table(tmp_path, content).read()


def test_a_folder_is_no_table(tmp_path):
    with pytest.raises(FedNASError, match="use dataset=folder"):
        Table(root=str(tmp_path), image_size=8).read()


def test_too_many_rows_are_refused_without_holding_them(tmp_path):
    reader = table(tmp_path, "path,label\n" + "a.png,xyz\n" * sheet.MAX_ROWS)
    tracemalloc.start()
    try:
        with pytest.raises(FedNASError, match="may have 2,000,000 rows"):
            reader.read()
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


PIECES = [*',;\t"\n\r\0 \\/~\ufeffü', "..", "path", "label", "split", "client", "train", "a.png"]


@settings(max_examples=150)
@given(
    st.sampled_from([b"", b"path,label\n", b"label;path;split\r\n", b"\xff\xfe"]),
    st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=3), max_size=25),
)
def test_any_bytes_give_entries_or_our_error(tmp_path, start, pieces):
    try:
        entries = table(tmp_path, start + b"".join(pieces)).read_entries()
    except FedNASError:
        return
    assert len({entry.source for entry in entries}) == len(entries) > 0
    assert all(entry.label and entry.split in ("", "train") for entry in entries)


@settings(max_examples=60)
@given(
    st.lists(st.text('aé0.,;|" =', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_label_survives_any_dialect(tmp_path, labels, delimiter, encoding, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([("path", "label"), *enumerate(labels)])
    entries = table(tmp_path, text.getvalue().encode(encoding)).read_entries()
    assert [entry.label for entry in entries] == labels
