"""`GossipStrategy` under Lightning's Trainer, beside DDP. test_loops.py has Fabric."""

import pytest

from integrations.on_ranks import with_modules

pytestmark = [pytest.mark.integration, pytest.mark.ranks(2)]
ALLREDUCE = {"algorithm": "gradient_allreduce"}
on_ranks = with_modules("lightning_runs")


@on_ranks
def test_gradient_allreduce_equals_ddp(runs, common, folder):
    clipped = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
    variants = {
        "float32": lambda: {"model": runs.Model(0.1), **clipped},
        "bf16": lambda: {"model": runs.Model(), "precision": "bf16-mixed", **clipped},
        "scaler": lambda: {"model": runs.Model(0, 1), "plugins": runs.with_scaler(), **clipped},
        "manual": lambda: {"model": runs.Manual()},
    }
    for name, settings in variants.items():
        ddp = runs.fitted(folder, None, max_epochs=3, **settings())
        ours = runs.fitted(folder, ALLREDUCE, max_epochs=3, **settings())
        assert common.distance(ours.own[0], common.flat(ours), "moved") > 1e-2
        assert common.distance(common.flat(ours), common.flat(ddp), f"Lightning, {name}") < 1e-6
        assert ours.seen == ddp.seen
        logged = ours.trainer.callback_metrics
        assert "loss" in logged
        for key, value in ddp.trainer.callback_metrics.items():
            assert logged[key].item() == pytest.approx(value.item())


@on_ranks
def test_a_step_costs_one_exchange_and_no_collective(runs, common, folder):
    for options in {}, ALLREDUCE, {"algorithm": "adapt_with_combine"}, {"compression": "bfloat16"}:
        expected = common.traffic_of_a_step(common.net(), **options)
        for accumulation in 1, 2:
            model = runs.fitted(folder, options, accumulate_grad_batches=accumulation)
            assert model.cost_of(4) == expected
            assert common.is_sharded(model.seen[:16])


@on_ranks
def test_one_ranks_overflow_stops_no_exchange(runs, common, folder):
    import bluefog.torch as bf

    plugin = runs.with_scaler()
    model = runs.fitted(folder, {}, runs.Model(0, 1), plugins=plugin, gradient_clip_val=0.5)
    assert bf.allgather_object(plugin.scaler.get_scale()) == [256, 128]
    assert model.cost_of(2)[2] == model.cost_of(3)[2] > 0
    assert common.flat(model).isfinite().all()


@on_ranks
def test_validation_and_saving_use_the_mean_and_change_nothing(runs, common, folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    gossip = {"topology": common.LAZY}
    plain = runs.fitted(folder, gossip, limit_val_batches=0)
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    model = runs.fitted(
        folder, gossip, val_check_interval=2, callbacks=[saver], enable_checkpointing=True
    )
    assert model.own[8].equal(plain.own[8])
    assert not common.is_everywhere(model.own[6])
    assert model.evaluated[6].allclose(common.of_all(model.own[6]).mean(0), atol=1e-7)
    saved = runs.Model.load_from_checkpoint(folder / "step=6.ckpt", weights_only=True)
    assert common.flat(saved).equal(model.evaluated[6])

    assert common.flat(model).equal(model.evaluated[8])
    everything = next(iter(runs.DataLoader(common.Samples(12), 12)))
    loss = common.loss_of(model, everything).item()
    assert model.trainer.callback_metrics["loss"] == pytest.approx(loss)
    assert model.trainer.validate(model, runs.loaders()[1])[0]["loss"] == pytest.approx(loss)


@on_ranks
def test_a_resumed_run_equals_an_unbroken_one(runs, common, folder):
    import shutil

    from lightning.pytorch.callbacks import ModelCheckpoint

    import bluefog.torch as bf

    def fit(epochs, place, resume=None, **saving):
        saver = ModelCheckpoint(folder / place, "{step}", **saving)
        more = {"max_epochs": epochs, "callbacks": [saver], "enable_checkpointing": True}
        return runs.fitted(folder, {"topology": common.LAZY}, runs.Model(0.1), resume, **more)

    whole = fit(3, "whole")
    assert sorted(it.name for it in (folder / "whole").iterdir()) == [
        "step=12.ckpt",
        "step=12.ckpt.gossip",
    ]
    for place, saving in {
        "copy": {"save_last": True},
        "link": {"save_last": "link"},
        "validation": {"save_last": True, "save_on_train_epoch_end": False},
    }.items():
        fit(2, place, **saving)
        assert len([*(folder / place).glob("*.gossip/*")]) == 1 + (place != "link")
        resumed = fit(3, "resumed", folder / place / "last.ckpt")
        assert min(resumed.own) == 9
        assert resumed.own[12].equal(whole.own[12]), place

    if bf.rank() == 0:
        shutil.copy(folder / "copy/last.ckpt", folder / "moved.ckpt")
    bf.barrier()
    with pytest.warns(UserWarning, match="all resume from the mean"):
        fit(3, "resumed", folder / "moved.ckpt")
    assert min(runs.fitted(folder, resume=folder / "moved.ckpt", max_epochs=3).own) == 9
    fit(1, "weights", save_weights_only=True)
    assert [it.name for it in (folder / "weights").iterdir()] == ["step=4.ckpt"]


@on_ranks
def test_a_checkpoint_is_named_by_a_metric_that_differs_between_ranks(runs, common, folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    import bluefog.torch as bf

    class Unsynced(runs.Model):
        def validation_step(self, batch, _):
            self.log("loss", common.loss_of(self, batch))

    gossip = {"topology": common.LAZY}
    saver = ModelCheckpoint(folder, "{step}-{loss:.4f}", "step", mode="max", save_top_k=2)
    saving = {"max_epochs": 3, "callbacks": [saver], "enable_checkpointing": True}
    whole = runs.fitted(folder, gossip, Unsynced(), **saving)
    assert len(set(bf.allgather_object(saver.best_model_path))) == 2
    assert len([*folder.glob("step*")]) == 4
    [path] = folder.glob("step=8*.ckpt")
    resumed = runs.fitted(folder, gossip, Unsynced(), path, max_epochs=3)
    assert resumed.own[12].equal(whole.own[12])


@on_ranks
def test_fit_twice_then_test_and_predict(runs, common, folder):
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Tied(runs.Model):
        def __init__(self):
            super().__init__()
            self.twin = torch.nn.Linear(4, 16)
            self.twin.weight = self.net[0].weight

        test_step = runs.Model.validation_step

        def predict_step(self, batch):
            return self(batch[1])

    model, saver = Tied(), ModelCheckpoint(folder, monitor="loss", save_last=True)
    saving = {"callbacks": [saver], "enable_checkpointing": True}
    trainer = runs.trainer(folder, {"topology": common.LAZY}, **saving)
    trainer.fit(model, *runs.loaders())
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, *runs.loaders())
    assert model.cost_of(15)[0] == 0
    assert not common.is_everywhere(model.own[16])
    assert common.flat(model).allclose(common.of_all(model.own[16]).mean(0), atol=1e-7)
    [result] = trainer.test(model, runs.loaders()[1], ckpt_path="best")
    assert result["loss"] == pytest.approx(saver.best_model_score.item())
    assert sum(map(len, trainer.predict(model, runs.loaders()[1]))) == 6
    trainer.save_checkpoint(folder / "end.ckpt")
    assert common.flat(Tied.load_from_checkpoint(folder / "end.ckpt")).equal(common.flat(model))


@on_ranks
def test_callbacks(runs, common, folder):
    from lightning.pytorch import callbacks
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.tuner import Tuner

    gossip = {"topology": common.LAZY}
    stopper = callbacks.EarlyStopping("loss", min_delta=100, patience=2)
    monitor, logger = callbacks.LearningRateMonitor(), CSVLogger(folder)
    model = runs.fitted(folder, gossip, max_epochs=9, callbacks=[stopper, monitor], logger=logger)
    assert max(model.own) == 12
    assert list(monitor.lrs) == ["lr-AdamW"]
    assert common.flat(model).equal(model.evaluated[12])

    # It swaps each rank's own average in for validation, and again at the end.
    plain = runs.fitted(folder, gossip)
    model = runs.fitted(folder, gossip, callbacks=[callbacks.WeightAveraging()])
    assert model.own[8].equal(plain.own[8])
    average = sum(model.own.values()) / 8
    assert common.flat(model).allclose(common.of_all(average).mean(0), atol=1e-6)

    model, trainer = runs.Model(), runs.trainer(folder, gossip)
    Tuner(trainer).lr_find(model, *runs.loaders(), num_training=3, update_attr=False)
    trainer.fit(model, *runs.loaders())
    assert model.own[8].equal(plain.own[8])


@on_ranks
def test_optimizers_that_need_the_closure(runs, common, folder):
    import torch

    class Lbfgs(runs.Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    model = runs.fitted(folder, ALLREDUCE, Lbfgs())
    assert len(model.seen) > 32
    assert common.is_everywhere(model.own[8])


@on_ranks
def test_sigterm_stops_each_rank_and_saves(runs, common, folder):
    import signal

    from lightning.pytorch.callbacks import OnExceptionCheckpoint
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    import bluefog.torch as bf

    class Preempted(runs.Model):
        def on_train_batch_start(self, batch, number):
            if number == 1:
                before = common.traffic()
                signal.raise_signal(signal.SIGTERM)
                assert (common.traffic() == before).all()

    model, saver = Preempted(), OnExceptionCheckpoint(folder)
    saving = {"callbacks": [saver], "enable_checkpointing": True}
    with pytest.raises(SIGTERMException):
        runs.fitted(folder, {"topology": common.LAZY}, model, **saving)
    first = common.of_all(model.own[2])[0]
    bf.barrier()
    assert common.flat(runs.Model.load_from_checkpoint(saver.ckpt_path)).equal(first)


@on_ranks
def test_what_is_refused(runs, common, folder):
    import torch

    import bluefog.torch as bf

    class Naive(runs.Model):
        def configure_optimizers(self):
            return bf.GossipOptimizer(torch.optim.SGD(self.parameters(), 0.1), self)

    for alone in {"strategy": "auto", "devices": 1}, {}:
        with pytest.raises(RuntimeError, match=r"pass strategy=bluefog\.lightning\.GossipStrategy"):
            runs.fitted(folder, None, Naive(), **alone)
    with pytest.raises(ValueError, match="remove the line that wraps the optimizer"):
        runs.fitted(folder, {}, Naive())
    with pytest.raises(ValueError, match="no DDP to take ddp_comm_hook"):
        runs.GossipStrategy(ddp_comm_hook=print)
    with pytest.raises(ValueError, match="forks no ranks"):
        runs.GossipStrategy(start_method="spawn")
    with pytest.raises(ValueError, match="need a folder that all hosts share"):
        runs.fitted(folder, {}).trainer.save_checkpoint("memory://last.ckpt")
