"""The docs' links and paths lead somewhere, and commands.md keeps up with the command line."""

import re

import click
import pytest
from click.testing import CliRunner

from cdmpp.cli import main
from helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("zoo/*/*.md"))]
COMMANDS = (ROOT / "docs/commands.md").read_text("utf-8")
SHOWN = re.findall(r"```console\n\$ cdmpp (.*?)\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
SOURCE_FOLDERS = "cdmpp", "e2e", "predictor", "profiler", "zoo"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leaves(group, prefix=""):
    for name, command in group.commands.items():
        yield from leaves(command, f"{name} ") if isinstance(command, click.Group) else [(prefix + name, command)]


def flags_after(start):
    (line,) = re.findall(rf"^{start}.*", COMMANDS, re.MULTILINE)
    return set(re.findall(r"`(--[a-z-]+)`", line)), line


@each_page
def test_relative_links_and_anchors(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_paths_in_code_spans_and_blocks_exist(page):
    code = re.findall(r"```.*?```|`[^`]+`", re.sub(r"\[`[^`]+`\]\(", "(", page.read_text("utf-8")), re.DOTALL)
    folders = tuple(f"{name}/" for name in (*SOURCE_FOLDERS, "benchmarks", "tests", "docs", ".ci"))
    words = re.findall(r"[\w./*-]+", " ".join(code))
    paths = [word for word in words if word.startswith(folders) and "NAME" not in word]
    assert [path for path in paths if not (any(ROOT.glob(path)) or any(page.parent.glob(path)))] == []


@each_page
def test_no_page_points_outside_the_repository(page):
    assert "../shared" not in page.read_text("utf-8")


def test_the_pages_that_the_source_names_exist():
    files = [path for folder in (*SOURCE_FOLDERS, "benchmarks") for path in (ROOT / folder).rglob("*")]
    text = "".join(path.read_text("utf-8") for path in files if path.suffix in (".py", ".json"))
    assert {page for page in re.findall(r"docs/[\w-]+\.md", text) if not (ROOT / page).exists()} == set()


def test_the_readme_links_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(("name", "command"), dict(leaves(main)).items(), ids=dict(leaves(main)))
def test_commands_md_lists_each_flag(name, command):
    listed, row = flags_after(rf"\| \[`{name}[ `]")
    if "size flags" in row or "model flags" in row:
        listed |= flags_after(r"- The \*size flags")[0]
    if "model flags" in row:
        listed |= flags_after(r"- The \*model flags")[0]
    assert listed == {param.opts[0] for param in command.params if isinstance(param, click.Option)} - {"--format"}


def test_commands_md_lists_each_environment_variable():
    source = "".join(path.read_text("utf-8") for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py"))
    names = set(re.findall(r'os\.environ(?:\.\w+\(|\[)"(\w+)"', source))
    assert "CDMPP_HOME" in names and [name for name in names if f"`{name}`" not in COMMANDS] == []


@pytest.mark.parametrize(("command", "shown"), SHOWN, ids=[command for command, _ in SHOWN])
def test_the_readme_shows_real_output(command, shown, monkeypatch):
    """It may leave out the last lines."""
    monkeypatch.chdir(ROOT)
    result = CliRunner().invoke(main, command.split(), env={"COLUMNS": "100"})
    assert " ".join(result.stdout.split()).startswith(" ".join(shown.split()))
