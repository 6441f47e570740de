import pytest

from fednas import config
from fednas.study import disclosure
from tests import support

BASELINES = sorted(path.stem for path in (config.CONF / "baseline").glob("*.yaml"))


def told(target):
    settings = {"baseline._target_": target, "secure_aggregation": True}
    return " ".join(
        [*disclosure.coordinator_learns(settings, 5), *disclosure.what_remains(settings)]
    )


@pytest.mark.parametrize("name", BASELINES)
def test_a_site_hears_of_feature_means_exactly_when_its_learner_sends_them(name):
    baseline = support.settings(f"baseline={name}", "mode=personalized").baseline
    sends = baseline.learner_class.sends_features
    assert ("means of its images' features" in told(baseline.target)) == sends
    assert ("pooled means of features" in told(baseline.target)) == sends
    assert "own code" not in told(baseline.target)


def test_a_site_hears_that_a_studys_own_learner_may_send_more():
    assert "own code adds" in told("lab.Learner")
