"""A restart under Lightning gives the batches of an unbroken run, or is refused."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 5


def sampled(dataset, **options):
    sampler = ts.TraceBatchSampler(dataset, 80)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=ts.collate, **options)


def streamed(dataset, **options):
    return DataLoader(ts.TraceStream(dataset, 80), batch_size=None, **options)


PLAIN = {
    "sampler": sampled,
    "sampler, workers": lambda dataset: sampled(dataset, num_workers=1),
    "stream": streamed,
    "stream, workers": lambda dataset: streamed(dataset, num_workers=2, persistent_workers=True),
}
STATEFUL = {
    "loader": lambda dataset: ts.make_loader(dataset, 80),
    "stateful stream": lambda dataset: StatefulDataLoader(ts.TraceStream(dataset, 80), None),
    "bare stream": lambda dataset: ts.TraceStream(dataset, 80),
}
LOADERS = PLAIN | STATEFUL


class Module(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.weight, self.make, self.seen = torch.nn.Parameter(torch.ones(())), make, []

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        self.seen.append(batch.ids)
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(make, folder=None, resume=None, **options):
    """The batches of three epochs. Checkpoints are saved after each step and each epoch."""
    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        logger=False,
        callbacks=savers if folder else [],
        enable_checkpointing=bool(folder),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(module := Module(make), ckpt_path=resume)
    return module.seen


@pytest.mark.parametrize("kind", LOADERS)
def test_a_restart_is_exact_or_refused(raw_path, tmp_path, kind):
    def make():
        return LOADERS[kind](ts.OfflineDataset(raw_path))

    loader = make()
    unbroken = [batch.ids for _ in range(3) for batch in loader]
    assert fit(make, tmp_path) == unbroken
    assert fit(make, resume=tmp_path / "epoch=0.ckpt") == unbroken[STEPS:]
    # After an epoch's last batch, Lightning gives any StatefulDataLoader an empty epoch.
    for step in (STEPS + 2, 2 * STEPS)[: 1 if kind == "stateful stream" else 2]:
        if kind in STATEFUL or (kind, step) == ("sampler", 2 * STEPS):
            assert fit(make, resume=tmp_path / f"step={step}.ckpt") == unbroken[step:]
        else:
            with pytest.raises(ValueError, match="make_loader"):
                fit(make, resume=tmp_path / f"step={step}.ckpt")


@pytest.mark.parametrize("kind", ["sampler, workers", "stream"])
def test_a_loader_that_is_made_anew_for_each_epoch_does_not_repeat(raw_path, kind):
    dataset = ts.OfflineDataset(raw_path)
    seen = fit(lambda: LOADERS[kind](dataset), reload_dataloaders_every_n_epochs=1)
    assert len(set(map(tuple, seen))) == 3 * STEPS


def test_short_epochs_of_an_endless_stream_skip_nothing_also_after_a_restart(raw_path, tmp_path):
    def make():
        return ts.make_loader(ts.TraceStream(raw_path, 80, steps_per_epoch=7))

    seen = fit(make, tmp_path, limit_train_batches=2)
    assert seen == [batch.ids for batch in make()][:6]
    assert fit(make, resume=tmp_path / "epoch=1.ckpt", limit_train_batches=2) == seen[4:]


def test_a_loader_serves_for_validation_too(raw_path):
    class Validated(Module):
        def val_dataloader(self):
            return ts.make_loader(dataset[300:], 25)

        def validation_step(self, batch):
            validated.extend(batch.ids)

    dataset, validated = ts.OfflineDataset(raw_path), []
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(Validated(lambda: ts.make_loader(dataset[:300], 100)))
    assert len(validated) == len(set(validated)) == 100
