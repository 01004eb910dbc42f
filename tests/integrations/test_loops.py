"""Accelerate and Fabric, where the program has its own loop."""

import copy
import pickle
from functools import partial

import pytest

from integrations.on_ranks import with_modules

pytestmark = [pytest.mark.integration, pytest.mark.ranks(2)]
ALLREDUCE = {"algorithm": "gradient_allreduce"}
on_ranks = with_modules("loop_runs")


@on_ranks
def test_gradient_allreduce_equals_ddp(runs, common, folder):
    for kind in runs.LOOPS:
        for precision in None, "bf16", "scaler":
            # The last step of an epoch has fewer batches.
            settings = {"accumulation": 3, "dropout": 0.1, "precision": precision}
            overflow = 1 if precision == "scaler" else None
            ddp = kind(None, **settings).train(3, overflow)
            ours = kind(ALLREDUCE, **settings).train(3, overflow)
            name = f"{kind.__name__}, {precision}"
            assert common.distance(ours.own[0], ours.own[-1], "moved") > 1e-2
            assert common.distance(ours.own[-1], ddp.own[-1], name) < 1e-6
            assert (ours.seen, ours.rate) == (ddp.seen, ddp.rate)
            assert ours.own[0].equal(ours.own[1]) == (precision == "scaler")


@on_ranks
def test_a_step_costs_one_exchange_and_no_collective(runs, common, folder):
    for options in {}, ALLREDUCE, {"algorithm": "adapt_with_combine"}, {"compression": "bfloat16"}:
        expected = common.traffic_of_a_step(common.net(), **options)
        for kind in runs.LOOPS:
            for accumulation in 1, 2:
                run = kind(options, accumulation).train(2)
                assert run.cost_of_last_step() == expected
                assert common.is_sharded(run.seen[:16])


@on_ranks
def test_one_ranks_overflow_stops_no_exchange_and_no_scheduler(runs, common, folder):
    import bluefog.torch as bf

    for kind in runs.LOOPS:
        run = kind({"topology": common.LAZY}, precision="scaler", shuffle=False).train(1, 1)
        first, second = bf.allgather_object(run.scaler.get_scale())
        assert first == 2 * second
        assert len(set(bf.allgather_object(run.rate))) == 1
        assert run.own[-1].isfinite().all()

        run.save(path := folder / kind.__name__)
        resumed = kind({"topology": common.LAZY}, precision="scaler", shuffle=False)
        resumed.load(path)
        assert resumed.scaler.get_scale() == run.scaler.get_scale()


@on_ranks
def test_evaluation_and_saving_use_the_mean_and_change_nothing(runs, common, folder):
    import bluefog.torch as bf

    for kind in runs.LOOPS:
        plain = kind({"topology": common.LAZY}, shuffle=False).train(3)
        run = kind({"topology": common.LAZY}, shuffle=False).train().evaluate()
        assert not common.is_everywhere(run.own[-1])
        assert run.evaluated[0].allclose(common.of_all(run.own[-1]).mean(0), atol=1e-7)

        run.train().save(path := folder / kind.__name__)
        bf.barrier()
        saved = common.net()
        saved.load_state_dict(run.saved_weights(path))
        assert common.flat(saved).allclose(common.of_all(run.own[-1]).mean(0), atol=1e-7)
        with bf.averaged(run.model):
            run.evaluate()
        assert run.evaluate().evaluated[-1].equal(common.flat(saved))
        assert run.train().own[-1].equal(plain.own[-1])


@on_ranks
def test_a_resumed_run_equals_an_unbroken_one(runs, common, folder):
    import bluefog.torch as bf

    for kind in runs.LOOPS:
        settings = {"gossip": {"topology": common.LAZY}, "dropout": 0.1, "shuffle": False}
        path = folder / kind.__name__
        whole = kind(**settings).train()
        whole.save(path)
        whole.train().evaluate().save(path)
        whole.train()
        bf.barrier()
        assert len([*folder.glob(f"{kind.__name__}*/**/ranks-*")]) == 1
        resumed = kind(**settings).train().evaluate()
        resumed.load(path)
        assert resumed.train().own[-1].equal(whole.own[-1])

        ddp = kind(shuffle=False).train()
        ddp.save(path)
        bf.barrier()
        resumed = kind(ALLREDUCE, shuffle=False)
        resumed.load(path)
        assert resumed.train().own[-1].allclose(ddp.train().own[-1], atol=1e-6)


@on_ranks
def test_accelerate_saves_the_mean_in_the_usual_ways(runs, common, folder):
    import bluefog.torch as bf

    for gossip in {"topology": common.LAZY}, {}:
        run = runs.AccelerateLoop(gossip).train()
        mean, saved = common.of_all(run.own[-1]).mean(0), common.net()
        run.accelerator.save_model(run.model, folder / "all")
        saved.load_state_dict(run.accelerator.get_state_dict(run.model))
        assert common.flat(saved).allclose(mean, atol=1e-7)
        assert common.flat(run.model).equal(run.own[-1])
        run.accelerator.wait_for_everyone()
        if run.accelerator.is_main_process:
            run.accelerator.save_model(run.model, folder / "main")
        bf.barrier()
        for name in "all", "main":
            saved.load_state_dict(run.saved_weights(folder / name))
            assert common.flat(saved).allclose(mean, atol=1e-7)
        for duplicate in copy.deepcopy(run.model), pickle.loads(pickle.dumps(run.model)):
            common.loss_of(duplicate, next(iter(common.Samples())))
            assert common.flat(duplicate).equal(common.flat(saved))
        assert b"bluefog" not in pickle.dumps(run.model)
        bf.barrier()


@on_ranks
def test_a_bare_save_pretrained_writes_the_mean(runs, common, folder):
    import torch

    import bluefog.torch as bf
    from integrations.transformers_runs import GPT2LMHeadModel, gpt2

    accelerator, model = runs.accelerator({"topology": common.LAZY}), gpt2()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    def by_all(path):
        accelerator.unwrap_model(model).save_pretrained(path, accelerator.is_main_process)

    def by_the_main_one(path):
        if accelerator.is_main_process:
            model.save_pretrained(path)
        accelerator.wait_for_everyone()

    def by_the_accelerator(path):
        if accelerator.is_main_process:
            accelerator.save_model(model, path)
            model.config.save_pretrained(path)
        accelerator.wait_for_everyone()

    def averaged(path):
        with bf.averaged(model):
            if accelerator.is_main_process:
                model.save_pretrained(path)

    def given_the_state(path):
        state = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            model.save_pretrained(path, state_dict=state)

    for save in by_all, by_the_main_one, by_the_accelerator, averaged, given_the_state:
        tokens = torch.randint(64, (2, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        mean = common.of_all(common.flat(model)).mean(0)
        save(path := folder / save.__name__)
        bf.barrier()
        assert common.flat(GPT2LMHeadModel.from_pretrained(path)).allclose(mean, atol=1e-7), save


@on_ranks
def test_lora_with_gradient_checkpointing_saves_the_mean_of_its_adapters(runs, common, folder):
    import peft
    import torch

    import bluefog.torch as bf
    from integrations.transformers_runs import gpt2

    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
    (base := gpt2(seed=0)).gradient_checkpointing_enable()
    accelerator, model = (
        runs.accelerator({"topology": common.LAZY}),
        peft.get_peft_model(base, config),
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    for step in range(3):
        before, tokens = bf.bytes_sent(), torch.arange(8)[None] + bf.rank() + step
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    assert 0 < bf.bytes_sent() - before < base.num_parameters()
    assert not common.is_everywhere(common.flat(model))
    mean = common.of_all(common.flat(model)).mean(0)
    model.save_pretrained(folder, is_main_process=accelerator.is_main_process)
    bf.barrier()
    saved = peft.PeftModel.from_pretrained(gpt2(seed=0), folder)
    assert common.flat(saved).allclose(mean, atol=1e-7)


@on_ranks
def test_the_state_dict_of_a_ranks_own_model_comes_with_a_warning(runs, common, folder):
    import warnings

    import bluefog.torch as bf

    for kind in runs.LOOPS:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not the mean")
            kind(ALLREDUCE).train().model.state_dict()
            run = kind({"topology": common.LAZY})
            run.model.state_dict()
            run.train().save(folder / kind.__name__)
            bf.barrier()
            run.load(folder / kind.__name__)
            with bf.averaged(run.model):
                run.model.state_dict()
            run.evaluate().model.state_dict()
        with pytest.warns(UserWarning, match="own weights, not the mean"):
            run.train().model.state_dict()


@on_ranks
def test_a_loader_that_begins_without_gradients_is_an_evaluation(runs, common, folder):
    import torch

    for kind in runs.LOOPS:
        run = kind({"topology": common.LAZY}).train()
        with torch.no_grad():
            for _ in run.held_out:
                assert common.is_everywhere(common.flat(run.model))


@on_ranks
def test_frozen_tensors_that_differ_are_averaged_and_saved(runs, common, folder):
    import torch

    import bluefog.torch as bf

    def prepared():
        model = common.net()
        model.average = torch.nn.Parameter(torch.zeros(3), requires_grad=False)
        model.own = torch.nn.Parameter(torch.full([2], float(bf.rank())))
        model.register_buffer("count", torch.zeros(1))
        model._ddp_params_and_buffers_to_ignore = ["own"]
        accelerator = runs.accelerator({})
        # The optimizer comes first, and by itself.
        optimizer = accelerator.prepare(torch.optim.SGD(model[0].parameters(), 0.1))
        return accelerator, accelerator.prepare(model), optimizer

    accelerator, model, optimizer = prepared()
    assert common.is_everywhere(model[3].weight.detach())
    model.average += bf.rank()
    model.count += 4 * bf.rank()
    optimizer.step()
    accelerator.wait_for_everyone()
    assert (model.average[0], model.count, model.own[0]) == (0.5, 2, bf.rank())
    model.own.data += 1
    accelerator.save_state(folder / "saved")
    # What the program writes while the model is the mean stays.
    model.count.fill_(7)
    optimizer.step()
    assert (model.average[0], model.count) == (bf.rank(), 7)

    bf.barrier()
    accelerator, model, optimizer = prepared()
    accelerator.load_state(folder / "saved")
    assert (model.average[0], model.count) == (bf.rank(), 4 * bf.rank())
    assert model.own[0] == bf.rank() + 1


@on_ranks
def test_fabric_saves_the_mean_of_a_model_that_was_not_set_up(runs, common, folder):
    run, average = runs.FabricLoop({}).train(), common.net()
    own = common.flat(average)
    run.fabric.save(folder / "saved", {"model": average})
    assert common.flat(average).equal(own)
    average.load_state_dict(run.saved_weights(folder / "saved"))
    assert common.flat(average).allclose(common.of_all(own).mean(0), atol=1e-7)


@on_ranks
def test_bf_steps_takes_what_accelerate_has_prepared(runs, common, folder):
    from itertools import chain

    from torch.utils.data import DataLoader

    import bluefog.torch as bf

    def train(total, checkpoint, stops_at=None):
        run = runs.AccelerateLoop({"topology": common.LAZY})
        sampler = bf.ElasticSampler(common.Samples())
        loader = DataLoader(common.Samples(), 4, sampler=sampler)
        batches = chain(run.accelerator.prepare(loader))
        state = {"sampler": sampler, "scheduler": run.scheduler, "checkpoint": folder / checkpoint}
        for step in bf.steps(total, run.model, run.optimizer, **state, every=3):
            if step == stops_at:
                break
            run.seen += (batch := next(batches))[0].tolist()
            run.model.train()
            run.take(batch, True, 1)
            if step % 3 == 2:
                run.evaluate()
        return run

    whole = train(8, "whole")
    assert common.is_sharded(whole.seen[:16])
    train(8, "broken", stops_at=4)
    assert common.flat(train(8, "broken").model).equal(common.flat(whole.model))


@on_ranks
def test_the_obvious_ports_are_refused(runs, common, folder):
    import torch

    import bluefog.torch as bf

    def step(set_up, wraps=True, steps_plain=False):
        model = common.net()
        plain = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer = set_up(model, bf.GossipOptimizer(plain, model) if wraps else plain)
        (plain if steps_plain else optimizer).step()

    with pytest.raises(RuntimeError, match=r"from bluefog\.accelerate import Accelerator"):
        step(runs.accelerator().prepare)
    with pytest.raises(RuntimeError, match=r"Fabric knows nothing.*GossipStrategy"):
        step(runs.fabric().setup)
    for ours in runs.accelerator({}).prepare, runs.fabric({}).setup:
        with pytest.raises(ValueError, match="remove the line that wraps the optimizer"):
            step(ours)
        with pytest.raises(RuntimeError, match="SGD would train each rank's model alone"):
            step(ours, wraps=False, steps_plain=True)


@on_ranks
def test_what_else_is_refused(runs, common, folder):
    import os
    from unittest import mock

    import accelerate
    import torch
    from lightning import Fabric
    from torch.distributed.optim import ZeroRedundancyOptimizer

    import bluefog.accelerate
    from bluefog.lightning import GossipStrategy

    for name in "deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config":
        with pytest.raises(ValueError, match=f"cannot run with {name}"):
            runs.accelerator({}, **{name: object()})
    variable = mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true")
    with variable, pytest.raises(ValueError, match="cannot run with ACCELERATE_USE_FSDP"):
        runs.accelerator({})
    hook = accelerate.DDPCommunicationHookType.FP16
    with pytest.raises(ValueError, match="pass compression="):
        runs.accelerator(
            {}, kwargs_handlers=[accelerate.DistributedDataParallelKwargs(comm_hook=hook)]
        )

    common.forget_accelerate()
    accelerate.PartialState()
    with pytest.raises(RuntimeError, match="takes this process for rank 0 of 1"):
        bluefog.accelerate.Accelerator()

    accelerator = runs.accelerator({})
    with pytest.raises(NotImplementedError, match=r"bf\.join"):
        accelerator.join_uneven_inputs([])
    with pytest.raises(ValueError, match="has no values yet"):
        accelerator.prepare(torch.nn.LazyLinear(1))
    with pytest.raises(ValueError, match="broadcasts the weights"):
        accelerator.prepare(ZeroRedundancyOptimizer(common.net().parameters(), torch.optim.SGD))
    with pytest.raises(TypeError, match="derive your strategy from FabricGossipStrategy"):
        Fabric(strategy=type("Own", (GossipStrategy,), {})())


@on_ranks
def test_saving_on_the_main_process_alone_is_refused(runs, common, folder):
    import bluefog.torch as bf

    run, hint = runs.AccelerateLoop({}, shuffle=False).train(), "not only the main process"
    save = partial(run.save, folder / "alone")
    with pytest.raises(bf.MismatchError, match=hint):
        (run.accelerator.wait_for_everyone if bf.rank() else save)()
    run.accelerator.wait_for_everyone()
    with pytest.raises(bf.StallError, match=None if bf.rank() else hint):
        (run.train if bf.rank() else save)()


@on_ranks
def test_every_algorithm_evaluates_saves_and_resumes(runs, common, folder):
    import torch

    import bluefog.torch as bf

    asynchronous = "win_put", "pull_get", "push_sum"
    choices = [{"algorithm": name} for name in bf.algorithms.ALGORITHMS]
    choices += [{"compression": name} for name in bf.compression.COMPRESSIONS]
    for gossip in [*choices, {"num_steps_per_communication": 3}]:
        if gossip.get("algorithm") not in ("gradient_allreduce", "diloco"):
            gossip["topology"] = common.LAZY
        if gossip.get("algorithm") == "clipped_gossip":
            gossip["algorithm"] = bf.algorithms.ClippedGossip(attackers=0)
        new = partial(runs.AccelerateLoop, gossip, shuffle=False, optimizer=torch.optim.SGD)
        run = new().train().evaluate()
        assert common.is_everywhere(run.evaluated[0]), gossip
        run.save(folder / "saved")
        run.train()
        bf.barrier()
        resumed = new()
        resumed.load(folder / "saved")
        resumed.train()
        if gossip.get("algorithm") not in asynchronous:
            assert run.own[-1].equal(resumed.own[-1]), gossip
            assert run.own[-1].equal(new().train(2).own[-1]), gossip


@on_ranks
def test_accelerate_compiles_the_model(runs, common, folder):
    import torch

    def trained(**arguments):
        run = runs.AccelerateLoop({"topology": common.LAZY}, 2, shuffle=False, **arguments)
        return run.train().evaluate().train()

    compiled, plain = trained(dynamo_backend="eager"), trained()
    assert isinstance(compiled.model, torch._dynamo.OptimizedModule)
    assert compiled.own[-1].equal(plain.own[-1])
    assert compiled.evaluated[0].equal(plain.evaluated[0])
    compiled.save(folder / "saved")
    compiled.accelerator.wait_for_everyone()
    assert common.flat(compiled.model).allclose(common.of_all(plain.own[-1]).mean(0), atol=1e-7)
