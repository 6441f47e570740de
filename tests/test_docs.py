"""The manual names everything that exists, and nothing that does not."""

import re
import shlex
from importlib import import_module

import pytest
import yaml

from fednas.cli import SUBCOMMANDS
from fednas.config import CONF, EXPERIMENTS, GLOBAL
from fednas.store.identity import flattened
from tests.support import REPOSITORY

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
}
CHOICES = list(CONF.glob("*/*.yaml"))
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
        words = shlex.split(command, comments=True)
        if set(words[:1]) & {"--config-dir", *SUBCOMMANDS} - {"prepare"}:
            continue
        for key, equals, values in (word.partition("=") for word in words):
            if key in choices:
                assert set(values.split(",")) <= choices[key], command
            elif equals and not key.lstrip("+").startswith("hydra"):
                assert key in keys or key.startswith("+callbacks."), command


def test_the_architectures_files_and_folders_exist():
    page = PAGES[REPOSITORY / "docs/architecture.md"].split("Tests on real data")[0]
    named = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page)
    homes = REPOSITORY, REPOSITORY / "fednas"
    assert {"cli/train.py", "site/"} < set(named)
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []


def test_the_public_names_exist():
    section = PAGES[REPOSITORY / "docs/extending.md"].split("## Public names")[1]
    rows = re.findall(r"^\| (`fednas.*?) \| (.*) \|$", section, re.MULTILINE)
    assert len(rows) > 5
    for modules, names in rows:
        first, *others = re.findall(r"`(.+?)`", modules)
        for module, its_names in zip([first, *others], names.split(";"), strict=True):
            found = import_module(module, package=first.rpartition(".")[0])
            assert all(hasattr(found, name) for name in re.findall(r"`(.+?)`", its_names)), module
