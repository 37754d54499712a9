import runpy

import pytest
import torch

from tests.test_docs import blocks


@pytest.mark.filterwarnings("ignore::DeprecationWarning:keras", "ignore:Maximum number")
def test_the_page_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    (tmp_path / "page.py").write_text("\n".join(blocks("docs/sbi.md", "python")))
    torch.manual_seed(0)
    with torch.enable_grad():  # Puts back what importing BayesFlow changes.
        names = runpy.run_path("page.py")
    assert names["draws"].mean(0).tolist() == pytest.approx([0.5, -0.5], rel=0.2)
    # The page trains BayesFlow for only two epochs. The prior's mean is 0.
    assert names["samples"][0].mean(0).tolist() == pytest.approx([0.5, -0.5], rel=0.7)
