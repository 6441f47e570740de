"""What a site will and will not do for a coordinator."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fednas
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.errors import FedNASError, Refusal
from fednas.heads.at_site import HeadSpec, RotationKey
from fednas.heads.sampling import Sample
from fednas.heads.tasks import SumFeatures
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.secure.keys import SiteKeys
from fednas.site.messages import unpacked
from fednas.study.agreement import Disagreement, require_agreement
from fednas.study.key_exchange import exchange_keys
from fednas.study.participant import Participant
from fednas.study.records import Records
from fednas.study.site_configs import SiteConfigs
from fednas.study.wire import Assignment, JoinOptions
from tests.study.studies import SMALL, kinds_that_a_site_knows
from tests.support import REPOSITORY

STUDY = ["dataset=folder", *SMALL, "baseline=fedavg", "model=resnet8", "keep_local=[head]"]


@pytest.fixture(scope="module")
def settings():
    return Settings.checked(composed(STUDY))


@pytest.fixture(scope="module")
def honest(scans):
    """North's first task, and its seat."""
    settings = Settings.checked(composed([*STUDY, f"dataset.root={scans}"]))
    plan = Plan(settings, roster := Simulation(settings).roster)
    stage = plan.stages[0]
    request = stage.training(roster.clients[0], stage.initial_state())
    return request, Assignment(index=0, classes=roster.classes, unseen=False)


@pytest.fixture
def site(scans, tmp_path):
    rules = JoinOptions(
        settings=[f"dataset.root={scans / 'north'}", "device=cpu"], allow_plain=True
    )
    return Participant("north", tmp_path, rules)


def told(settings, origins, assignment, study_id="first"):
    return SiteConfigs(settings, origins, study_id).config_for(assignment)


def changed(model, key, value):
    name, _, rest = key.partition(".")
    return model.model_copy(
        update={name: changed(getattr(model, name), rest, value) if rest else value}
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("blueprint.method.target", "fednas.cli.os.system", "not part of FedNAS"),
        ("blueprint.network.name", "os.system", "not part of FedNAS"),
        ("blueprint.training.callbacks", {"a": {"_target_": "this"}}, "not part of FedNAS"),
        ("blueprint.training.keep_local", ("head", "this:s"), "not part of FedNAS"),
        ("blueprint.training.keep_local", (), "breaks the study's own settings"),
        ("blueprint.seed", 1, "breaks the study's own settings"),
        ("site", 1, "another site"),
    ],
)
def test_a_task_that_breaks_the_terms_is_refused(site, settings, honest, key, value, message):
    request, seat = honest
    site.accept(told(settings, [], seat))
    with pytest.raises(Refusal, match=message):
        site.perform(*request._replace(task=changed(request.task, key, value)).message)
    assert site.perform(*request.message).payload


@pytest.mark.parametrize("key", ["stage", "personal"])
def test_a_task_cannot_name_a_path(site, settings, honest, key):
    request, seat = honest
    site.accept(told(settings, [], seat))
    with pytest.raises(ValueError, match="should match pattern"):
        site.perform(*request._replace(task=changed(request.task, key, "../other")).message)


def test_the_terms_hold_no_path_and_a_site_would_read_none(site, settings, scans):
    with_paths = settings.model_copy(update={"pretrained": "secret/w.safetensors", "out": "secret"})
    terms = told(with_paths, [], None)
    assert "secret" not in terms.model_dump_json()
    luring = terms.settings | {"dataset.root": str(scans / "south"), "dataset.name": "cifar10"}
    assert "cyst" in site.accept(terms.model_copy(update={"settings": luring})).classes


def test_a_site_whose_data_has_changed_does_not_go_on(site, settings, honest):
    seat = honest[1]
    sha256 = site.accept(told(settings, [], seat)).sha256
    site.accept(told(settings, [], seat.model_copy(update={"sha256": sha256})))
    with pytest.raises(FedNASError, match=r"not those with which this site began.*for a new study"):
        site.accept(told(settings, [], seat.model_copy(update={"sha256": "other"})))


def test_a_sites_folder_serves_one_study_of_any_length(site, settings, honest):
    records, seat = Records(site.out, site.rules), honest[1].model_copy(update={"sha256": "begun"})
    records.begin(told(settings, [], seat), 3, b"key")
    records.require_acceptable(told(settings.model_copy(update={"rounds": 99}), [], seat))
    with pytest.raises(Refusal, match="a study with another lr"):
        records.require_acceptable(told(settings.model_copy(update={"lr": 1.0}), [], seat))
    with pytest.raises(Refusal, match="belongs to another study"):
        records.require_acceptable(told(settings, [], None, "second"))


@pytest.mark.parametrize("choice", ["secure_aggregation=false", "privacy.repeatable=true"])
def test_a_study_that_shows_more_than_totals_needs_the_operators_consent(tmp_path, choice):
    def accept(*overrides, allow_plain=False):
        study = Settings.checked(composed([*STUDY, "secure_aggregation=true", *overrides]))
        records = Records(tmp_path, JoinOptions(settings=(), allow_plain=allow_plain))
        records.require_acceptable(told(study, [], None))

    accept()
    accept(choice, allow_plain=True)
    with pytest.raises(Refusal, match="--allow-plain"):
        accept(choice)


def test_a_site_knows_every_kind_of_task_from_its_own_imports_and_the_manual_explains_each():
    known = kinds_that_a_site_knows()
    source = "".join(path.read_text("utf-8") for path in (REPOSITORY / "fednas").rglob("*.py"))
    assert sorted(known) == sorted(re.findall(r'kind: Literal\["(\w+)"\] =', source))
    manual = (REPOSITORY / "docs/real-sites.md").read_text("utf-8")
    assert [kind for kind in known if f"`{kind}`" not in manual] == []


def test_a_secure_study_gets_no_update_in_the_clear(site, settings, honest):
    request, seat = honest
    site.accept(told(settings.model_copy(update={"secure_aggregation": True}), [], seat))
    with pytest.raises(Refusal, match="without masks"):
        site.perform(*request.message)


@pytest.mark.parametrize("rotation", [None, RotationKey(label="sum", public=True)])
def test_a_secure_study_gets_no_features_without_the_secret_rotation(
    site, settings, honest, rotation
):
    request, seat = honest
    site.accept(told(settings.model_copy(update={"secure_aggregation": True}), [], seat))
    head = HeadSpec(sample=Sample(train=8, val=8), balanced=False, rotation=rotation)
    where = {"site": 0, "stage": "heads", "round": 1, "masked_as": "features"}
    task = SumFeatures(blueprint=request.task.blueprint, head=head, **where)
    with pytest.raises(Refusal, match="breaks the study's own settings"):
        site.perform(*request._replace(task=task).message)


def test_a_site_refuses_a_key_that_is_swapped_after_the_study_has_begun(tmp_path, settings):
    ours = exchange_keys(tmp_path, told(settings, [], None), has_joined=False)["public_key"]

    def begun_with(other_key):
        public_keys = ours, other_key
        keys = replace(SiteKeys.load(tmp_path), public_keys=public_keys)
        begun = {"sha256": "begun", "rotation_secret": keys.seal_rotation_secret()[0]}
        seat = Assignment(index=0, classes=(), unseen=False, public_keys=public_keys, **begun)
        return told(settings, [], seat)

    theirs, swapped = (SiteKeys.generate().public_key for _ in range(2))
    for has_joined in False, True:
        exchange_keys(tmp_path, begun_with(theirs), has_joined)
    with pytest.raises(Refusal, match="may have swapped a key"):
        exchange_keys(tmp_path, begun_with(swapped), has_joined=True)
    assert SiteKeys.load(tmp_path).public_keys == (ours, theirs)


def test_an_update_over_too_few_images_is_withheld_with_its_loss(site, settings, honest):
    request, seat = honest
    site.rules = site.rules.model_copy(update={"min_images": 100})
    site.accept(told(settings, [], seat))
    answer = site.perform(*request.message)
    assert json.loads(answer.header).keys() == {"macs", "withheld", "personal"}
    assert not unpacked(answer.payload)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "9.9"}, f"the coordinator has {fednas.__version__}, 'south' has 9.9"),
        ({"shape": (1, 8, 8)}, "channels differ: 'north' has 3, 'south' has 1"),
        ({"shape": (3, 9, 9)}, "image sizes differ"),
    ],
)
def test_a_disagreement_names_who_has_what(site, settings, change, message):
    profile = site.accept(told(settings, [], None))
    require_agreement({"north": profile, "south": profile}, settings)
    with pytest.raises(Disagreement, match=message):
        require_agreement({"north": profile, "south": profile.model_copy(update=change)}, settings)


def test_sites_whose_deep_images_get_different_windows_disagree(settings, tmp_path):
    profiles = {}
    for name, brightest in {"north": 4000, "south": 60000}.items():
        for index in range(20):
            (folder := tmp_path / name / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(index).integers(brightest, size=(8, 8), dtype=np.uint16)
            Image.fromarray(pixels).save(folder / f"{index}.png")
        site = Participant(
            name, tmp_path / "out", JoinOptions(settings=[f"dataset.root={folder.parent}"])
        )
        profiles[name] = site.accept(told(settings, [], None))
    with pytest.raises(Disagreement, match="The intensity windows differ: 'north' has"):
        require_agreement(profiles, settings)
