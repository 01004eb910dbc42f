"""An `IterableDataset`, which the stock trainers have rank 0 read and broadcast."""

import pytest

from integrations.on_ranks import with_modules

pytestmark = [pytest.mark.integration, pytest.mark.ranks(2)]


@with_modules("loop_runs")
def test_accelerate_trains_on_a_share_and_evaluates_each_sample_once(runs, common, folder):
    import torch
    from torch.utils.data import DataLoader

    import bluefog.torch as bf

    run = runs.AccelerateLoop({"topology": common.LAZY})
    for has_length in False, True:
        stream = common.stream_of(range(7), has_length)
        loader = run.train().accelerator.prepare(DataLoader(stream, 2))
        before = common.traffic()
        assert torch.cat([*loader]).tolist() == [[0, 1, 4, 5], [2, 3, 6, 0]][bf.rank()]
        assert (common.traffic() == before).all()
        run.model.eval()
        gathered = [run.accelerator.gather_for_metrics(it) for it in loader]
        assert torch.cat(gathered).tolist() == [*range(7)]
        assert common.is_everywhere(common.flat(run.model))

    batches = common.stream_of(torch.arange(8).split(2))
    loader = run.train().accelerator.prepare(DataLoader(batches, batch_size=None))
    assert torch.cat([*loader]).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][bf.rank()]


@with_modules("transformers_runs")
def test_transformers_evaluates_and_predicts_each_sample_once(runs, common, folder):
    def count(predictions):
        return {"count": len(predictions.label_ids)}

    for has_length in False, True:
        texts = runs.Texts(11)
        stream = common.stream_of([texts[index] for index in range(11)], has_length)
        keywords = {"eval_dataset": stream, "compute_metrics": count}
        settings = {"per_device_eval_batch_size": 4, "eval_strategy": "steps", "eval_steps": 6}
        run = runs.trainer(folder, gossip={}, keywords=keywords, **settings)
        assert len(run.predict(stream).predictions) == 11
        run.train()
        assert [it["eval_count"] for it in run.state.log_history if "eval_count" in it] == [11]
        assert run.predict(stream).label_ids[:, -1].tolist() == texts.tokens[:, -1].tolist()


@with_modules("transformers_runs")
def test_transformers_resumes_inside_a_stream(runs, common, folder):
    given = {"gossip": {"topology": common.LAZY}, "keywords": {"train_dataset": runs.Stream()}}
    whole = runs.trained(folder, **given, save_strategy="steps", save_steps=2)
    resumed = runs.trained(folder / "b", **given, resume=str(folder / "checkpoint-2"))
    assert resumed.probe.own[6].equal(whole.probe.own[6])
