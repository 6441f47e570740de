"""Lightning as its users know it."""

import re
import shutil

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

import fednas
from fednas.check.cases import SMALL
from fednas.data.batches import Batch
from fednas.errors import FedNASError
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Learner
from fednas.models.architecture import SearchNetwork
from tests import support
from tests.learners import plain
from tests.runs import FEDAVG, SMALL_SEARCH


class Talkative(Learner):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.counter = SumMetric()

    def training_step(self, batch):
        super().training_step(batch)
        self.counter.update(len(batch.labels))
        self.log("images", self.counter)
        self.log_dict({"steps": torch.tensor(float(self.global_step)), "round": 7})
        self.log("nothing", float("nan"))


class Watching(Callback):
    seen = []  # noqa: RUF012

    def __init__(self, stop=False):
        self.stop, self.calls = stop, []

    def on_before_backward(self, *_):
        self.calls.append("backward")

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls.append(type(optimizer).__name__)

    def on_train_batch_end(self, trainer, module, *_):
        module.log("watched", 1.0)
        trainer.should_stop = self.stop

    def on_train_end(self, trainer, module):
        self.seen.append((self.calls, trainer.global_step, set(trainer.callback_metrics)))


def module_name(kind):
    return f"tests.learners.test_module.{kind}"


def test_what_a_learner_logs_reaches_the_metrics(run):
    even = *FEDAVG, "partition=iid", "batch_size=5", "rounds=2"
    done = run(*even, f"baseline._target_={module_name('Talkative')}")
    for round, row in enumerate(done.metrics, 1):
        assert (row["steps"], row["images"], row["logged/round"]) == (2, 14, 7)  # steps 1, 2 and 3
        assert (row["round"], "nothing" in row) == (round, False)


@pytest.mark.parametrize("stop", [False, True])
def test_each_client_gets_new_callbacks_with_all_their_hooks(tmp_path, monkeypatch, stop):
    monkeypatch.setattr(Watching, "seen", [])
    common = support.tiny(*SMALL_SEARCH, "mode=personalized", "rounds=1", "local_epochs=2")
    done = fednas.run(
        *common,
        adapt_epochs=0,
        callbacks={"mine": {"_target_": module_name("Watching"), "stop": stop}},
        out=tmp_path,
    )
    steps = 1 if stop else 2
    calls = ["backward", "backward", "Adam", "backward", "SGD"] * steps
    assert Watching.seen == [(calls, 2 * steps, {"watched"})] * 3
    assert done.metrics[0]["watched"] == 1
    shutil.rmtree(done.folder / "sites")  # so that the model has to be made again
    with pytest.raises(FedNASError, match="add --trust"):
        fednas.load_model(done, "0")


def test_callbacks_may_be_a_list_of_names():
    settings = support.settings(f"callbacks=[{module_name('Watching')}]")
    assert settings.callbacks == {"0": {"_target_": module_name("Watching")}}
    with pytest.raises(FedNASError, match="must name a subclass of Callback"):
        support.settings("callbacks=[os.getcwd]")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loaders", [1, 2])
def test_a_stock_trainer_takes_the_steps_that_a_run_takes(loaders):
    def searcher():
        torch.manual_seed(0)
        network = SearchNetwork(SMALL, 4, 1, ("skip_connect", "dil_conv_3x3"))
        return SearchLearner(network, plain.training(), SearchRules(alpha_lr=0.1))

    def loader(part):
        return DataLoader(TensorDataset(images[part], labels[part]), batch_size=8)

    stock, direct = searcher(), searcher()
    images, labels = torch.randn(8, 3, *SMALL.image_size), torch.arange(8) % 4
    whole, halves = loader(slice(8)), [loader(slice(4)), loader(slice(4, 8))]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(stock, whole if loaders == 1 else halves, whole)

    direct.configure_optimizers()
    for _ in range(2):
        direct.training_step([Batch(*next(iter(half))) for half in halves])
    assert stock.dump().sha256() == direct.dump().sha256()
    assert trainer.global_step == 4
    scores, (logits,) = dict(trainer.callback_metrics), trainer.predict(stock, whole)
    torch.testing.assert_close(logits, direct.eval().network(images))
    assert scores["val_accuracy"] == (logits.argmax(1) == labels).float().mean()
    assert scores["train_loss"] == direct._losses[-1]


@pytest.mark.filterwarnings("ignore")
def test_the_manuals_example_learns_digits(tmp_path, monkeypatch):
    page = (support.REPOSITORY / "docs/extending.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    torch.manual_seed(0)
    exec(
        re.search(r"```python\n(.*?)```", page.split("## Lightning")[1], re.DOTALL)[1], names := {}
    )
    hits = names["logits"].argmax(1) == names["y"][600:800]
    assert names["accuracy"].item() == pytest.approx(hits.float().mean().item())
    assert names["accuracy"] > 0.4
