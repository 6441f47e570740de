import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fednas.errors import FedNASError
from fednas.spaces.genotype import PUBLISHED, Genotype, derive
from fednas.spaces.genotype_text import load, parse, to_json

DARTS = PUBLISHED["DARTS_V2"]
PRINTED = """Genotype(
    normal=[('sep_conv_3x3', 0), ('sep_conv_3x3', 1), ('sep_conv_3x3', 0), ('sep_conv_3x3', 1),
            ('sep_conv_3x3', 1), ('skip_connect', 0), ('skip_connect', 0), ('dil_conv_3x3', 2)],
    normal_concat=range(2, 6),
    reduce=[('max_pool_3x3', 0), ('max_pool_3x3', 1), ('skip_connect', 2), ('max_pool_3x3', 1),
            ('max_pool_3x3', 0), ('skip_connect', 2), ('skip_connect', 2), ('max_pool_3x3', 1)],
    reduce_concat=[2, 3, 4, 5])"""
JSON = json.dumps(to_json(DARTS))


@pytest.mark.parametrize(
    "given",
    [
        "darts_v2",
        PRINTED,
        f"DARTS_V2 = {PRINTED}\n",
        f"05/12 10:31:02 AM genotype = {PRINTED}",
        f"from genotypes import Genotype\nmine = {PRINTED}  # found today\n",
        JSON,
        f'{{"status": "finished", "genotype": {JSON}}}',
    ],
)
def test_every_form_gives_the_same_genotype(given):
    assert load(given) == DARTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [JSON, PRINTED])
def test_a_file_reads_as_editors_save_it(tmp_path, text, encoding):
    (tmp_path / "genotype.json").write_text(text + "\n", encoding=encoding, newline="\r\n")
    assert load(str(tmp_path / "genotype.json")) == load(str(tmp_path)) == DARTS


@given(st.integers(0, 10**6))
def test_what_we_write_we_read(seed):
    genotype = derive(np.random.default_rng(seed).random((2, 14, 8)))
    assert parse(str(genotype)) == parse(json.dumps(to_json(genotype))) == genotype


def test_nothing_is_evaluated(tmp_path):
    with pytest.raises(FedNASError, match="Cannot read"):
        parse(PRINTED.replace("range(2, 6)", f"open({str(tmp_path / 'made')!r}, 'w')"))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("DARTS_V3", "no genotype file 'DARTS_V3'.*DARTS_V2"),
        ("x" * 5000, "no genotype file"),
        (PRINTED[:-1], "Cannot read"),
        (PRINTED.replace("range(2, 6)", "[4, 5]"), "normal_concat must be"),
        (PRINTED.replace("range(2, 6)", f"range({10**30})"), "normal_concat must be"),
        (PRINTED.replace("('dil_conv_3x3', 2)", ""), "must list 8"),
        (JSON.replace('"format": 1', '"format": 2'), "Upgrade"),
        ('{"genotype": null}', "needs a normal and a reduce cell"),
        (PRINTED + " " * 70_000, "64 KB at most"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_genotype_is_explained(given, message):
    with pytest.raises(FedNASError, match=message):
        load(given)


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**26)
    tracemalloc.start()
    try:
        with pytest.raises(FedNASError, match=r"huge\.json.*64 KB at most"):
            load(str(tmp_path / "huge.json"))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@st.composite
def spoiled(draw):
    text = draw(st.sampled_from([PRINTED, JSON]))
    start = draw(st.integers(0, len(text)))
    pieces = st.sampled_from([*"()[]{},'\"*=-\\\0\n09", "None", "1e999", "range()", "**{}", "[]"])
    return (
        text[:start] + draw(pieces | st.text(max_size=3)) + text[start + draw(st.integers(0, 3)) :]
    )


@given(spoiled() | st.text())
@example(PRINTED.replace("0)", "0x" + "f" * 5000 + ")", 1))
@example(PRINTED.replace("range(2, 6)", "-" * 20_000 + "1"))
@example(PRINTED.replace("range(2, 6)", "range(2, 6, 0)"))
@example(PRINTED.replace("range(2, 6)", "{[]: 1}"))
@example('{"normal":' + "[" * 30_000)
@example("Genotype('\ud800')")
def test_any_text_gives_a_genotype_or_our_error(text):
    try:
        genotype = load(text)
    except FedNASError:
        return
    assert Genotype(genotype.normal, genotype.reduce) == parse(str(genotype))
