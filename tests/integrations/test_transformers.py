"""`bluefog.transformers.Trainer`, beside the stock one under DDP."""

import shutil

import pytest

from integrations.on_ranks import with_modules

pytestmark = [pytest.mark.integration, pytest.mark.ranks(2)]
ALLREDUCE = {"algorithm": "gradient_allreduce"}
on_ranks = with_modules("transformers_runs")


@on_ranks
def test_gradient_allreduce_equals_ddp(runs, common, folder):
    settings = {
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        "warmup_steps": 2,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.1,
        "logging_steps": 2,
        "eval_strategy": "epoch",
    }
    # Adam would magnify the rounding of gradients that are zero in theory.
    variants = {
        "sgd": {"optim": "sgd"},
        "adamw, checkpointing": {"adam_epsilon": 1e-4, "gradient_checkpointing": True},
        "bf16": {"optim": "sgd", "bf16": True},
    }
    for name, more in variants.items():
        ddp = runs.trained(folder, runs.gpt2(0.1), **settings, **more)
        ours = runs.trained(folder, runs.gpt2(0.1), ALLREDUCE, **settings, **more)
        assert type(ddp.model_wrapped).__name__ == "DistributedDataParallel"
        assert ours.model_wrapped is ours.model
        assert common.distance(ours.probe.own[1], ours.probe.own[6], "moved") > 1e-3
        assert common.distance(ours.probe.own[6], ddp.probe.own[6], f"Trainer, {name}") < 1e-6
        for key in "loss", "eval_loss", "learning_rate", "grad_norm":
            theirs, own = (
                [it[key] for it in run.state.log_history if key in it] for run in (ddp, ours)
            )
            assert own
            assert own == pytest.approx(theirs, rel=1e-4)


@on_ranks
def test_float16_with_an_overflow_on_one_rank(runs, common, folder):
    import torch

    import bluefog.torch as bf

    def trained(gossip, place=folder, resume=None):
        settings = {"fp16": True, "optim": "sgd", "gradient_accumulation_steps": 2}
        run = runs.trainer(place, gossip=gossip, save_strategy="steps", save_steps=3, **settings)
        # Accelerate does this only on a GPU.
        run.accelerator.native_amp = True
        run.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256)

        def overflow(_, __, output):
            assert output.dtype == torch.float16
            if (bf.rank(), run.state.global_step) == (1, 1):
                output.register_hook(lambda it: it * torch.inf)

        run.model.lm_head.register_forward_hook(overflow)
        run.train(resume)
        return run, bf.allgather_object(run.accelerator.scaler.get_scale())

    (ddp, _), (ours, scales) = trained(None), trained(ALLREDUCE)
    assert scales == [128, 128]
    assert ours.probe.own[2].equal(ours.probe.own[1])
    assert common.distance(ours.probe.own[6], ddp.probe.own[6], "Trainer, scaler") < 1e-6

    run, scales = trained({"topology": common.LAZY})
    assert scales == [256, 128]
    assert run.probe.own[6].isfinite().all()
    assert run.probe.cost_of(2)[2] == run.probe.cost_of(3)[2] > 0
    assert run.lr_scheduler.last_epoch == 6
    resumed, scales = trained({"topology": common.LAZY}, folder / "b", str(folder / "checkpoint-3"))
    assert scales == [256, 128]
    assert resumed.probe.own[6].equal(run.probe.own[6])


@on_ranks
def test_a_step_costs_one_exchange_and_no_collective(runs, common, folder):
    expected = common.traffic_of_a_step(runs.gpt2())
    assert expected[0] == 0
    for accumulation in 1, 2:
        run = runs.trained(folder, gossip={}, gradient_accumulation_steps=accumulation)
        assert run.probe.cost_of(3) == expected
        assert run.args.average_tokens_across_devices
    assert common.is_sharded(run.train_dataset.seen[:20], 40)

    streamed = runs.trained(folder, gossip={}, keywords={"train_dataset": runs.Stream()})
    assert streamed.probe.cost_of(3) == expected

    costs = [
        runs.trained(folder, gossip=ALLREDUCE, gradient_accumulation_steps=it).probe.cost_of(2)
        for it in (1, 2)
    ]
    assert costs[0] == costs[1]
    halved = runs.trained(folder, gossip={"compression": "bfloat16"})
    assert halved.probe.cost_of(3)[2] < 0.7 * expected[2]


@on_ranks
def test_evaluation_and_saving_use_the_mean_and_change_nothing(runs, common, folder):
    gossip = {"topology": common.LAZY}
    plain = runs.trained(folder, gossip=gossip)
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    run = runs.trained(folder, gossip=gossip, **every)
    assert run.probe.own[6].equal(plain.probe.own[6])
    assert not common.is_everywhere(run.probe.own[4])
    mean = common.of_all(run.probe.own[4]).mean(0)
    assert run.probe.evaluated[4].allclose(mean, atol=1e-7)
    saved = runs.GPT2LMHeadModel.from_pretrained(folder / "checkpoint-4")
    assert common.flat(saved).equal(run.probe.evaluated[4])
    assert saved.lm_head.weight is saved.transformer.wte.weight
    [loss] = [it["eval_loss"] for it in run.state.log_history if it["step"] == 4]
    assert runs.trainer(folder, saved).evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-6)

    assert common.flat(run.model).equal(run.probe.evaluated[6])
    if run.is_world_process_zero():
        run.save_model(folder / "alone")
        saved = runs.GPT2LMHeadModel.from_pretrained(folder / "alone")
        assert common.flat(saved).equal(run.probe.evaluated[6])
    assert run.predict(runs.Texts(7)).predictions.shape == (7, 8, 64)


@on_ranks
def test_a_resumed_run_equals_an_unbroken_one(runs, common, folder):
    for algorithm, optim in ("drift_corrected", "adamw_torch"), ("exact_diffusion", "sgd"):
        gossip = {"topology": common.LAZY, "algorithm": algorithm}
        settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 7, "optim": optim}
        whole = runs.trained(folder, runs.gpt2(0.1), gossip, **settings)
        for step in 2, 5:
            place = str(folder / f"checkpoint-{step}")
            resumed = runs.trained(folder / "b", runs.gpt2(0.1), gossip, resume=place, **settings)
            assert min(resumed.probe.own) == step + 1
            assert resumed.probe.own[7].equal(whole.probe.own[7])
        assert len(list((folder / "checkpoint-5/gossip").iterdir())) == 1
    settings |= {"max_steps": 8, "save_total_limit": 1}
    assert [*runs.trained(folder, gossip=gossip, resume=True, **settings).probe.own] == [8]


@on_ranks
def test_each_rank_names_another_folder(runs, common, folder):
    """As when the name has the time in it. Under DDP, rank 0's gets the model."""
    import bluefog.torch as bf

    gossip, place = {"topology": common.LAZY}, folder / f"at-{bf.rank()}"
    whole = runs.trained(place, gossip=gossip, save_strategy="steps", save_steps=5)
    bf.barrier()
    resumed = runs.trained(folder, gossip=gossip, resume=str(folder / "at-0/checkpoint-5"))
    assert resumed.probe.own[6].equal(whole.probe.own[6])


@on_ranks
def test_a_callback_saves_the_mean_with_a_checkpoint(runs, common, folder):
    class Saver(runs.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                model.save_pretrained(folder / f"own-{state.global_step}")

    gossip, keywords = {"topology": common.LAZY}, {"callbacks": [Saver()]}
    run = runs.trained(folder, None, gossip, keywords, save_strategy="steps", save_steps=2)
    saved = runs.GPT2LMHeadModel.from_pretrained(folder / "own-2")
    assert common.flat(saved).allclose(common.of_all(run.probe.own[2]).mean(0), atol=1e-7)
    assert run.probe.own[6].equal(runs.trained(folder, gossip=gossip).probe.own[6])


@on_ranks
def test_checkpoints_without_the_ranks_states(runs, common, folder):
    import bluefog.torch as bf

    gossip = {"topology": common.LAZY}
    settings = {"save_strategy": "steps", "save_steps": 3, "optim": "sgd"}
    place = folder / "checkpoint-3"
    runs.trained(folder, gossip=gossip, **settings)
    assert [*runs.trained(folder / "ddp", resume=str(place), **settings).probe.own] == [4, 5, 6]

    # DDP overwrites the checkpoint, and leaves states in it that no longer belong there.
    ddp = runs.trained(folder, **settings)
    bf.barrier()
    assert (place / "gossip").exists()
    resumed = runs.trained(folder / "b", gossip=ALLREDUCE, resume=str(place), **settings)
    assert resumed.probe.own[6].allclose(ddp.probe.own[6], atol=1e-6)

    runs.trained(folder, gossip=gossip, **settings)
    if bf.rank() == 0:
        shutil.rmtree(place / "gossip")
    bf.barrier()
    with pytest.warns(UserWarning, match="all resume from the mean"):
        runs.trained(folder / "b", gossip=gossip, resume=str(place), **settings)
    runs.trained(folder, gossip=gossip, save_only_model=True, **settings)
    assert not (folder / "checkpoint-6/gossip").exists()


@on_ranks
def test_only_the_adapters_of_lora_travel(runs, common, folder):
    import peft

    import bluefog.torch as bf

    def lora():
        config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(runs.gpt2(seed=0), config)

    gossip, base = {"topology": common.LAZY}, 4 * runs.gpt2().num_parameters()
    every = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
    before = bf.bytes_sent()
    run = runs.trained(folder, lora(), gossip, gradient_checkpointing=True, **every)
    assert bf.bytes_sent() - before < base
    assert run.probe.cost_of(3) == common.traffic_of_a_step(lora(), **gossip)
    assert not common.is_everywhere(run.probe.own[4])

    place = folder / "checkpoint-4"
    parts = [it.read_bytes() for it in (place / "gossip").rglob("*.safetensors")]
    assert [(b"lora_A" in it, b"wte" in it) for it in parts] == [(True, False)] * 2
    saved = peft.PeftModel.from_pretrained(runs.gpt2(seed=0), place)
    assert common.flat(saved).equal(run.probe.evaluated[4])
    resumed = runs.trained(folder / "b", lora(), gossip, resume=str(place), **every)
    assert resumed.probe.own[6].equal(run.probe.own[6])


@on_ranks
def test_early_stopping_ends_with_the_best_model(runs, common, folder):
    from transformers import EarlyStoppingCallback

    run = runs.trained(
        folder,
        gossip={"topology": common.LAZY},
        keywords={"callbacks": [EarlyStoppingCallback(2)]},
        max_steps=50,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    assert run.state.global_step == run.state.best_global_step + 2 < 50
    assert common.flat(run.model).equal(run.probe.evaluated[run.state.best_global_step])


@on_ranks
def test_other_ways_to_build_the_model_and_optimizer(runs, common, folder):
    import torch

    import bluefog.torch as bf
    import bluefog.transformers

    gossip = {"algorithm": bf.algorithms.AdaptThenCombine(), "topology": common.LAZY}
    expected = common.traffic_of_a_step(runs.gpt2(), algorithm="adapt_then_combine")
    run = runs.trainer(folder, gossip=gossip, keywords={"model_init": lambda: runs.gpt2()})
    for _ in range(2):
        run.train()
        assert run.probe.cost_of(3) == expected

    model = runs.gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    run = runs.trainer(folder, model, gossip, {"optimizers": (optimizer, scheduler)})
    for times in 1, 2:
        run.evaluate()
        run.train()
        assert run.probe.cost_of(3) == expected
        assert optimizer.param_groups[0]["lr"] == 0.01 * 0.5 ** (6 * times)
        assert common.is_everywhere(common.flat(model))

    class Own(bluefog.transformers.Seq2SeqTrainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.AdamW(self.model.parameters())

    from transformers import Seq2SeqTrainingArguments

    settings = {"max_steps": 3, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments, probe = Seq2SeqTrainingArguments(str(folder), **settings), runs.Probe()
    run = Own(runs.gpt2(), arguments, train_dataset=runs.Texts(64), callbacks=[probe], **gossip)
    run.train()
    assert (probe.cost_of(3), arguments.world_size) == (expected, 2)
    assert run.evaluate(runs.Texts(4))["eval_loss"] > 0


@on_ranks
def test_a_compiled_model_trains_twice(runs, common, folder):
    import torch

    def trained(**changes):
        run = runs.trained(folder, gossip={"topology": common.LAZY}, max_steps=2, **changes)
        run.train()
        return run

    compiled, plain = trained(torch_compile_backend="eager"), trained()
    assert isinstance(compiled.model_wrapped, torch._dynamo.OptimizedModule)
    assert not common.is_everywhere(compiled.probe.own[2])
    assert common.flat(compiled.model).allclose(common.flat(plain.model), atol=1e-5)


@on_ranks
def test_a_schedule_free_optimizer_rebuilds_each_ranks_own_weights(runs, common, folder):
    import torch

    class Shifting(torch.optim.SGD):
        """Like those, it has other weights for evaluation, which it gets from the present ones."""

        is_training = True

        def _shift(self, is_training, amount):
            if self.is_training != is_training:
                self.is_training = is_training
                self.param_groups[0]["params"][0].data.add_(amount)

        def eval(self):
            self._shift(False, 1)

        def train(self):
            self._shift(True, -1)

    def trained(**changes):
        model = runs.gpt2()
        keywords = {"optimizers": (Shifting(model.parameters(), 0.1), None)}
        return runs.trained(folder, model, {"topology": common.LAZY}, keywords, **changes)

    plain, run = trained(), trained(eval_strategy="steps", eval_steps=2)
    assert run.probe.own[6].allclose(plain.probe.own[6], atol=1e-5)
    assert common.flat(plain.model).allclose(run.probe.evaluated[6], atol=1e-5)


@on_ranks
def test_what_is_refused(runs, common, folder):
    import torch

    import bluefog.torch as bf
    import bluefog.transformers

    def wrapped():
        model = runs.gpt2()
        optimizer = bf.GossipOptimizer(torch.optim.AdamW(model.parameters()), model)
        return {"model": model, "keywords": {"optimizers": (optimizer, None)}}

    for use_cpu in True, False:
        with pytest.raises(RuntimeError, match=r"from bluefog\.transformers import Trainer"):
            runs.trained(folder, **wrapped(), use_cpu=use_cpu)
    with pytest.raises(ValueError, match="remove the line that wraps the optimizer"):
        runs.trained(folder, gossip={}, **wrapped())
    for name in "deepspeed", "fsdp":
        arguments = runs.arguments(folder)
        setattr(arguments, name, "anything")
        with pytest.raises(ValueError, match=f"cannot run with the training argument {name}"):
            bluefog.transformers.Trainer(runs.gpt2(), arguments)
