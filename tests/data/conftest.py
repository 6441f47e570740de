import logging

import pytest


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDNAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def messages(monkeypatch):
    """What the readers log, wherever an earlier test has sent the program's messages."""
    logger, lines = logging.getLogger("fednas.data"), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield lines
    logger.setLevel(logging.NOTSET)
