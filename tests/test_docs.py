import re
import runpy
import shlex

import click
import pytest

import tracestore as ts
from tests.support import ROOT
from tracestore.cli.main import commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_readmes_program_runs_and_its_commands_do_the_same(tmp_path, monkeypatch, cli):
    [program] = blocks("README.md", "python")
    for folder in ("program", "shell"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.py").write_text(program)
    monkeypatch.chdir(tmp_path / "program")
    names = runpy.run_path("model.py", run_name="__main__")
    assert names["log_prior"].shape == names["y"].shape == names["latents"].shape[:1]

    monkeypatch.chdir(tmp_path / "shell")
    for line in blocks("README.md", "sh")[1].splitlines():
        done = cli(*shlex.split(line)[1:])
        assert done.status == 0, done.err
    assert "5,000, sorted" in done.out
    ys = [ts.OfflineDataset(tmp_path / f / "raw").stack("y")["y"] for f in ("program", "shell")]
    assert ys[0].tolist() == ys[1].tolist()


def test_the_guide_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guide.py").write_text("\n".join(blocks("docs/guide.md", "python")))
    names = runpy.run_path("guide.py")
    assert (len(names["training"]), names["mask"].shape[0]) == (1800, 64)


@pytest.mark.parametrize("name", commands.list_commands(None))
def test_every_command_is_documented_with_exactly_its_flags(name):
    rows = (ROOT / "docs/commands.md").read_text().splitlines()
    [row] = [row for row in rows if row.startswith(f"| `tracestore {name} ")]
    options = [p for p in commands.get_command(None, name).params if isinstance(p, click.Option)]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"`(-[\w-]+)`", row)) == flags


def test_every_public_name_is_documented():
    text = (ROOT / "docs/interface.md").read_text()
    assert [name for name in ts.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_every_page_is_listed(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
