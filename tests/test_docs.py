import doctest
import re
import runpy
import shlex

import click
import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.support import ROOT
from tracestore import inference
from tracestore.cli.main import commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: getattr(module, name) for module in (ts, inference) for name in module.__all__}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Runs a page's Python from top to bottom, and returns the names that it defined."""
    monkeypatch.chdir(tmp_path)

    def run(page, *shortcuts):
        program = "\n".join(blocks(page, "python"))
        for slow, quick in shortcuts:
            assert slow in program
            program = program.replace(slow, quick)
        (tmp_path / "page.py").write_text(program)
        return runpy.run_path("page.py")

    return run


def test_the_readme_reaches_the_exact_posterior_and_its_commands_make_the_same_traces(
    run_page, tmp_path, cli
):
    names = run_page("README.md", ("10_000", "2000"))
    [stated] = re.findall(r"exact answer is (\d\.\d+)", PAGES[0].read_text())
    demo = runpy.run_path(str(ROOT / "examples/demo.py"))
    assert demo["exact"](1.8).mean.item() == pytest.approx(float(stated), abs=0.005)
    assert names["result"].mean("burst").item() == pytest.approx(float(stated), abs=0.12)
    assert names["log_prior"].shape == names["y"].shape

    (tmp_path / "model.py").write_text(blocks("README.md", "python")[0])
    for line in blocks("README.md", "sh")[1].replace("10000", "2000").splitlines():
        done = cli(*shlex.split(line)[1:])
        assert done.status == 0, done.err
    assert "2,000, sorted" in done.out
    ys = [ts.OfflineDataset(path).stack("y")["y"] for path in ("runs", "bursts")]
    assert ys[0].tolist() == ys[1].tolist()


def test_the_guide_runs_from_top_to_bottom(run_page):
    names = run_page("docs/guide.md", ("1000, seed=0)", "3000, seed=0, refine=0)"))
    assert len(names["training"]) == 2000 - len(names["validation"]) == pytest.approx(1800, abs=50)
    assert names["positive"].stack("y")["y"].min() > 0
    learned = names["embedding"].weight.grad.any(1)
    addresses = names["dataset"].addresses
    assert learned[addresses["z"].id] and not learned[addresses["k"].id]
    assert names["mask"].sum() == len(names["packed"].address_ids)
    assert ts.record(names["external"]).length_controlled == 1

    # Given k and the noise, y is normal with the variance k + 1 + noise ** 2.
    variances = torch.arange(1, 4)[:, None] + torch.linspace(0.1, 0.2, 100) ** 2
    joint = Normal(0, variances.sqrt()).log_prob(torch.tensor(2.5)).exp().mean(1) / 3
    result, exact = names["result"], joint @ torch.arange(3.0) / joint.sum()
    assert result.log_evidence == pytest.approx(joint.sum().log().item(), abs=0.2)
    assert result.mean("k").item() == pytest.approx(exact.item(), abs=0.15)


def test_the_page_on_vectorized_models_moves_its_second_round_towards_the_observation(run_page):
    names = run_page("docs/vectorized.md")
    first, second = (names[name].stack("drift")["drift"] for name in ("first", "second"))
    assert (len(first), len(second), len(names["both"])) == (5000, 2000, 7000)
    assert abs(first.mean()) < 0.1 and second.mean() > 0.5


@pytest.mark.parametrize("name", commands.list_commands(None))
def test_every_command_is_documented_with_exactly_its_flags(name):
    rows = (ROOT / "docs/commands.md").read_text().splitlines()
    [row] = [row for row in rows if row.startswith(f"| `tracestore {name} ")]
    options = [p for p in commands.get_command(None, name).params if isinstance(p, click.Option)]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"`(-[\w-]+)`", row)) == flags


def test_every_public_name_is_documented():
    text = (ROOT / "docs/interface.md").read_text()
    assert [name for name in PUBLIC if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("name", [name for name, each in PUBLIC.items() if ">>>" in each.__doc__])
def test_the_example_in_a_docstring_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [example] = doctest.DocTestFinder(recurse=False).find(PUBLIC[name], name, module=False)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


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
