import os
import threading

import pytest
import wandb

from tests.tracking.stand_in import StandIn


@pytest.fixture(autouse=True)
def service(monkeypatch, tmp_path):
    """A user who has never logged in, and whose W&B knows no address but the stand-in's."""
    wandb.teardown()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with StandIn() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / "home" / name))
        monkeypatch.chdir(tmp_path)  # W&B also reads settings from ./wandb
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.fixture
def logged_in(service, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
