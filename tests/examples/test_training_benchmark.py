import json

from benchmarks import harness, training


def test_the_target_is_placed_between_the_validations_around_it(sorted_path, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "sorted_copy", lambda *_: sorted_path)
    flags = "--workloads branching --seeds 1 --mixes 4 --sampled-steps 1"
    training.main([*flags.split(), "--results", str(tmp_path)])

    result = json.loads((tmp_path / "training.json").read_text())["results"]["branching"]
    run = result["mixes"]["4"]["runs"]["0"]
    assert run["arrived"] and run["losses"][-1] <= result["target_loss"] <= run["losses"][-2]
    assert run["steps"] // training.STEPS_BETWEEN_VALIDATIONS == len(run["losses"]) - 2
