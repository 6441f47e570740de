import pytest
import yaml

from fednas.config import CONF
from fednas.tracking.wandb_client import may_upload


@pytest.mark.parametrize("name", ["digits", "cifar10", "cifar100", "gld23k"])
def test_a_public_name_with_another_reader_stays_offline(name):
    dataset = yaml.safe_load((CONF / "dataset" / f"{name}.yaml").read_bytes())
    assert may_upload({"logger": {"mode": "auto"}, "dataset": dataset})
    for reader in ("my.Reader", "fednas.data.folder.Folder"):
        own = dataset | {"_target_": reader}
        assert not may_upload({"logger": {"mode": "auto"}, "dataset": own})
        assert may_upload({"logger": {"mode": "online"}, "dataset": own})
