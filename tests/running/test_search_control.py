"""The quick form of experiment=search_control: a shorter echo, and two candidates."""

from tests import support

QUICK = "experiment=search_control dataset.image_size=[8,16] dataset.sites=[far,far]"
QUICK += " dataset.site_images=500 search.candidates=[avg_pool_3x3,dil_conv_5x5] alpha_lr=0.1"
QUICK += " rounds=8 retrain.rounds=6 batch_size=32 dataset.limit=null partition.clients=2"


def test_the_search_finds_the_operation_that_the_task_needs(tmp_path):
    """Seeds 0 to 3 end with weights of 0.63 to 0.78, from 0.5, and score 100%."""
    run = support.run(tmp_path, *QUICK.split())
    searched = [row for row in run.metrics if row["phase"] == "search"][-1]
    assert searched["reduce/dil_conv_5x5"] > 0.6
    assert sum(name == "dil_conv_5x5" for name, _ in run.results["genotype"]["reduce"]) >= 5
    assert run.results["test_accuracy"] > 0.95
