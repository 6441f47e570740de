import pytest

from tests.runs import warnings_given


@pytest.fixture
def warnings():
    with warnings_given() as messages:
        yield messages
