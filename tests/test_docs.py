"""The manual names everything that exists, and nothing that does not."""

import re
import shlex

import pytest
import yaml

from fednas.cli import SUBCOMMANDS
from fednas.config import ADDED, CONF, EXPERIMENTS, GLOBAL
from fednas.store.identity import flattened
from tests.support import REPOSITORY

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
}
CHOICES = [*CONF.glob("*/*.yaml"), *ADDED.glob("*/*.yaml")]
MANUAL = "\n".join(PAGES.values())


def config_keys():
    keys = set()
    for path in [CONF / "config.yaml", *CHOICES]:
        content = yaml.safe_load(path.read_text(encoding="utf-8"))
        is_global = path.parent == CONF or GLOBAL in path.read_text(encoding="utf-8")
        keys |= set(flattened(content, "" if is_global else f"{path.parent.name}."))
    internal = re.compile(r"hydra\.|.*\b(defaults|name|_target_)$")
    return {key for key in keys if not internal.match(key)}


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(PAGES[target]), anchor


def test_the_readme_lists_every_page():
    readme = PAGES[REPOSITORY / "README.md"]
    assert [p.name for p in PAGES if p.parent.name == "docs" and p.name not in readme] == []


def test_every_key_and_preset_is_documented():
    names = {key.rpartition(".")[2] for key in config_keys()}
    names |= {preset.stem for preset in EXPERIMENTS.glob("*.yaml")}
    assert {name for name in names if not re.search(rf"[`.=]{name}\b", MANUAL)} == set()


def test_commands_use_only_keys_and_choices_that_exist():
    choices = {
        a.parent.name: {b.stem for b in CHOICES if b.parent.name == a.parent.name} for a in CHOICES
    }
    choices["baseline_model"] = choices["model"]
    choices["experiment"] = {preset.stem for preset in EXPERIMENTS.glob("*.yaml")}
    keys = config_keys()
    commands = re.findall(
        r"^(?:python run\.py|fednas) (.*)", MANUAL.replace("\\\n", ""), re.MULTILINE
    )
    assert len(commands) > 20
    for command in commands:
        first, *_ = words = shlex.split(command, comments=True)
        if first == "--config-dir" or first in set(SUBCOMMANDS) - {"prepare"}:
            continue
        for key, equals, values in (word.partition("=") for word in words):
            if key in choices:
                assert set(values.split(",")) <= choices[key], command
            elif equals and not key.lstrip("+").startswith("hydra"):
                assert key in keys or key.startswith("+callbacks."), command
