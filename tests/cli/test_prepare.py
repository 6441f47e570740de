from fednas.cli import main
from tests.data.samples import SmallGld23k, write


def test_a_prepared_run_needs_no_network(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FEDNAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    settings = "dataset=gld23k mode=personalized dataset.min_user_images=6 dataset.image_size=8"
    settings += " baseline=fedavg model=cnn rounds=1 clients_per_round=2"
    settings += " device=cpu executor=inline logger=none report=false"
    with SmallGld23k().hosted(monkeypatch) as host:
        arguments = [*settings.split(), *(f"dataset.{k}={v}" for k, v in host.addresses.items())]
        assert main(["prepare", *arguments]) == 0
        said = capsys.readouterr().out
        assert said.index("experiment=gld23k_quick") < said.index("Downloading 14 images")
        assert "gld23k is ready: 14 images, 203 classes, 2 clients." in said
        assert [path.name for path in tmp_path.iterdir()] == ["cache"]

        host.sent.clear()
        assert main(arguments) == 0
        assert not host.sent
        assert len(list((tmp_path / "cache").glob("*.npy"))) == 1


def test_bad_data_is_reported_without_a_traceback(tmp_path, capsys):
    table = write(tmp_path / "my labels.csv", "path,label\na.png,x\nb.png,\n")
    assert main(["prepare", "dataset=table", f"dataset.root={table}"]) == 1
    assert "row 3: the label is empty" in capsys.readouterr().err


def test_help(capsys):
    assert main(["prepare", "--help"]) == 0
    assert "usage: fednas prepare" in capsys.readouterr().out
