"""`Trainer`, which runs Transformers' own loop on our `Accelerator`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import GradientAccumulationPlugin
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

import bluefog.torch as bf
from bluefog._trainers.job import refuse_elastic_job
from bluefog._trainers.optimizer import Options
from bluefog._trainers.own_state import sweep
from bluefog.accelerate._accelerator import (
    OWN_STATES,
    Accelerator,
    has_no_gpu,
    refuse_other_parallelism,
)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with gossip in the place of DDP.

    Evaluation, checkpoints and `save_model` use the mean of the ranks' models, and every rank holds
    it when `train` returns. A checkpoint also has each rank's own state, from which it resumes. To
    use another subclass of `transformers.Trainer`, derive a class from both, with this one first.

    It does not outlive a lost rank.

    Args:
        *args: As for `transformers.Trainer`.
        **kwargs: The same, and `algorithm`, `topology`, `compression`, `drift_correction` and
            `num_steps_per_communication`, as for `GossipOptimizer`.

    Raises:
        ValueError: With DeepSpeed, FSDP or tensor parallelism.
        RuntimeError: In a job that may lose ranks.
    """

    accelerator: Accelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = Options.take_from(kwargs)
        self._gossip_callback = _GossipCallback(self)
        bf.init()
        refuse_elastic_job("Trainer")
        super().__init__(*args, **kwargs)
        self._averages_tokens = self.args.average_tokens_across_devices
        # It comes first, so that the program's callbacks see the model that it leaves.
        self.callback_handler.callbacks.insert(0, self._gossip_callback)

    def create_accelerator_and_postprocess(self) -> None:
        """Replace Accelerate's accelerator by ours, with the same settings."""
        args = self.args
        for name in "deepspeed", "fsdp", "parallelism_config":
            if getattr(args, name):
                refuse_other_parallelism(f"the training argument {name}")
        if args.world_size < bf.size() and has_no_gpu():
            # New arguments set up the state of the process anew, which the old ones share.
            TrainingArguments(args.output_dir, use_cpu=True, ddp_backend=args.ddp_backend)
            args.use_cpu = True
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        accumulation = GradientAccumulationPlugin(**stock.gradient_state.plugin_kwargs)
        self.accelerator = Accelerator(
            mixed_precision=stock.mixed_precision,
            dataloader_config=stock.dataloader_config,
            gradient_accumulation_plugin=accumulation,
            dynamo_plugin=stock.state.dynamo_plugin,
            parallelism_config=stock.parallelism_config,
            **vars(self._options),
        )
        # A callback that saves often does so on one rank, while the others train on.
        self.accelerator.replicas.meets_to_save = False

    @contextmanager
    def _averaging_tokens(self, does: bool) -> Iterator[None]:
        before = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = does
        try:
            yield
        finally:
            self.args.average_tokens_across_devices = before

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As Transformers' own. Afterwards every rank holds the mean of the models."""
        is_last = resume_from_checkpoint is True
        found = get_last_checkpoint(self.args.output_dir) if is_last else resume_from_checkpoint
        self._gossip_callback.resumes_from = str(found) if found else None
        self._averages_tokens = self.args.average_tokens_across_devices
        # Counting the tokens of all ranks would make each step wait for all of them.
        with self._averaging_tokens(self._averages_tokens and self._options.acts_as_ddp):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextmanager
    def _with_the_mean(self, place: str) -> Iterator[None]:
        """Outside `train` the models are equal, so one rank may save alone, as under DDP."""
        if not self.is_in_train:
            self.accelerator.replicas.mean.note_agreement()
        with self.accelerator.replicas.mean.held(place):
            yield

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        _leave_training_mode(self.optimizer)
        does = (
            self._averages_tokens if self.is_in_train else self.args.average_tokens_across_devices
        )
        with self._with_the_mean("an evaluation"), self._averaging_tokens(does):
            yield

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate the mean model, which `on_evaluate` sees too."""
        with self._evaluating():
            return super().evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Run the mean model, for `predict` and for a subclass's own `evaluate`."""
        with self._evaluating():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the mean model. While `train` runs, every rank calls this."""
        folder = Path(output_dir or "")
        # Saving a checkpoint begins with this call, and ends by deleting the older ones.
        if self.is_in_train and folder.name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}":
            tag, replicas = None, self.accelerator.replicas
            if not self.args.save_only_model:
                own = replicas.own_state(self.accelerator.scaler)
                tag = own.save(folder / OWN_STATES, replicas.mean)
            sweep(folder / OWN_STATES, keep=tag)
            # Until our callback's next event, so that `on_save` sees the mean too.
            replicas.mean.hold("save_model")
        with self._with_the_mean("save_model"):
            super().save_model(output_dir, *args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with gossip as in `Trainer`."""


def _leave_training_mode(optimizer: object) -> None:
    """A schedule-free optimizer then rebuilds the weights, which it must do from the rank's own."""
    if callable(leave := getattr(optimizer, "eval", None)):
        leave()


class _GossipCallback(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.resumes_from: str | None = None

    def on_train_begin(self, *_: Any, **keywords: Any) -> None:
        """Transformers has prepared the model and the optimizer, and loaded any checkpoint."""
        accelerator = self._trainer.accelerator
        # It does not prepare a model that it has compiled in an earlier `train`.
        accelerator.replicas.add_model(keywords["model"])
        if self.resumes_from:
            accelerator.replicas.mean.release()
            own = accelerator.replicas.own_state(accelerator.scaler)
            own.load(Path(self.resumes_from, OWN_STATES))

    def _end_saving(self, *_: Any, **__: Any) -> None:
        self._trainer.accelerator.replicas.mean.release()

    on_step_begin = on_epoch_end = _end_saving

    def on_epoch_begin(self, *_: Any, **keywords: Any) -> None:
        self._end_saving()
        # Or the accelerator would take this epoch's loader for an evaluation, and average for it.
        keywords["model"].train()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        trainer, replicas = self._trainer, self._trainer.accelerator.replicas
        self._end_saving()
        if not (trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint):
            _leave_training_mode(trainer.optimizer)
        replicas.mean.hold("the end of training")
        replicas.mean.keep()
        replicas.stop_watching()
