import runpy

import torch

from tests.test_docs import blocks


def test_the_page_on_posteriors_runs_and_its_answers_are_right():
    exec("\n".join(blocks("docs/posteriors.md", "python")), names := {})
    result = names["result"]
    assert abs(result.mean("slope") - 2.5) < 0.03 and abs(result.std("slope") - 0.167) < 0.02


def test_the_page_on_results_runs_and_its_answers_are_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/results.md", "python")), names := {})
    exact = torch.tensor([1.2, -0.8])
    assert (names["high"] - exact - 0.736).abs().max() < 0.1 and names["report"].passed
    assert (names["plain"].mean("z") - exact).abs().max() < 0.1
    assert (names["replicas"].std(0) - 0.671).abs().max() < 0.07
    assert (names["z"].grad[0] - exact / 0.2).abs().max() < 1.5


def test_the_page_on_inference_runs_and_its_answers_are_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    (tmp_path / "page.py").write_text("\n".join(blocks("docs/inference.md", "python")))
    names = runpy.run_path("page.py")
    result, draws = names["result"], names["draws"]
    assert abs(result.mean("z") - 1.2) < 0.12 and abs(result.std("z") - 0.447) < 0.09
    assert (draws.mean("theta") - torch.tensor([0.3, 0.6])).abs().max() < 0.08
    assert (draws.std("theta") - 0.1).abs().max() < 0.09
