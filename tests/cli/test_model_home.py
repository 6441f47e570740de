import pytest

from fednas.cli.model_home import Home
from fednas.study.records import STUDY


@pytest.mark.parametrize(
    ("place", "belongs"),
    [
        ("export", True),
        ("export/client-north-int8", True),
        ("common/export-int8", True),
        ("sites/0/common", True),
        ("export/export", True),
        ("export/client-north/export/client-north", True),
        ("downloads/export", False),
        ("client-north", False),
    ],
)
def test_an_export_finds_its_data_wherever_the_defaults_put_it(tmp_path, place, belongs):
    (tmp_path / STUDY).touch()
    (tmp_path / place).mkdir(parents=True)
    home = Home.find(tmp_path / place, None, trust=False)
    assert (home and home.folder) == (tmp_path.resolve() if belongs else None)
