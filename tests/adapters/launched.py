"""The program that test_launchers.py starts on two ranks: launched.py TRAINER DATASET FOLDER.

Each trainer makes an unbroken run of three epochs, and then goes on again from each checkpoint of it. Every rank notes
its steps and what it has evaluated in FOLDER. The ranks meet in a file, and talk over loopback alone.
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

import shardkit

TRAINER, DATASET, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
MEETING = f"file://{FOLDER}/meeting"
EPOCHS, BATCH, MID_EPOCH = 3, 4, 13 + 5  # an epoch has 13 steps
train, val = shardkit.open(DATASET, "train"), shardkit.open(DATASET, "val")
notes = {"runs": {}, "evaluated": []}


def stamp(sample, rng):
    return sample | {"draw": rng.integers(2**40)}


SAMPLES = {"size": (8, 8), "channels": 1, "transform": stamp}


def training_loader(method="torch_loader", **options):
    return getattr(train, method)(BATCH, workers=0, **SAMPLES, **options)


def note(run, epoch, batch):
    notes["runs"].setdefault(run, []).append([epoch, batch["index"].tolist(), batch["draw"].tolist()])


def finish(rank):
    processes = [psutil.Process(), psutil.Process().parent()]
    sockets = [one for process in processes for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
    notes["listening"] = [one.laddr.ip for one in sockets]
    (FOLDER / f"rank{rank}.json").write_text(json.dumps(notes))


def join(rank):
    import torch.distributed

    torch.distributed.init_process_group("gloo", MEETING, rank=rank, world_size=2)


def own_loop(new_loader, first=None, after_step=lambda: None, evaluated=None):
    """A hand-written loop, which saves the position with `state_dict`."""
    states = {}

    def run(name, loader):
        for epoch in range(loader.state_dict()["epoch"], EPOCHS):
            for batch in loader.as_numpy_iterator() if TRAINER == "tensorflow" else loader:
                note(name, epoch, batch)
                after_step()
                if name == "unbroken" and len(notes["runs"][name]) in (MID_EPOCH, 13):
                    states["mid-epoch" if epoch else "end-of-epoch"] = json.dumps(loader.state_dict())

    run("unbroken", new_loader() if first is None else first)
    for name, state in states.items():
        loader = new_loader()
        loader.load_state_dict(json.loads(state))
        run(name, loader)
    notes["evaluated"] = [int(batch["index"][0]) for batch in evaluated or val.batches(1)]


def plain(rank=None, loader=None):
    import torch

    rank = int(os.environ[os.environ["RANK_VARIABLE"]]) if rank is None else rank
    loader = training_loader() if loader is None else loader
    assert len(loader) == 26 and len(next(iter(loader))["index"]) == BATCH  # a look before the group
    join(rank)
    own_loop(training_loader, loader, after_step=lambda: torch.distributed.all_reduce(torch.ones(1)))
    finish(rank)
    torch.distributed.destroy_process_group()


def spawn():
    import torch

    torch.multiprocessing.spawn(plain, (training_loader(),), 2)


def jax():
    import jax
    from jax._src import xla_bridge

    loader, address, rank = training_loader("batches"), os.environ["COORDINATOR"], int(os.environ["SLURM_PROCID"])
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    own_loop(lambda: training_loader("batches"), loader)
    assert not xla_bridge.backends_are_initialized()
    finish(rank)
    jax.distributed.shutdown()


def tensorflow():
    place = {"rank": json.loads(os.environ["TF_CONFIG"])["task"]["index"], "world_size": 2}
    own_loop(lambda: training_loader("tf_dataset", **place), evaluated=val.tf_dataset(1, **place))
    finish(place["rank"])


def lightning(builds_late=False, **limits):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    class OnLoopback(DDPStrategy):
        def setup_distributed(self):
            self.set_world_ranks()
            if not torch.distributed.is_initialized():
                join(self.global_rank)

    class Model(lightning.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.run, self.layers = run, torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Conv2d(1, 1, 1))

        def training_step(self, batch):
            note(self.run, self.current_epoch, batch)
            return self.layers(batch["image"] / 255).mean()

        def on_validation_start(self):
            notes["evaluated"] = []

        def validation_step(self, batch):
            notes["evaluated"] += batch["index"].tolist()
            self.log("mean", self.layers(batch["image"] / 255).mean(), sync_dist=True, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return training_loader()

    def fit(run, callbacks=(), checkpoint=None):
        early = None if builds_late else training_loader()
        if early:
            next(iter(early))
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=OnLoopback(),
            max_epochs=EPOCHS,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            reload_dataloaders_every_n_epochs=int(builds_late),
            **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
            **limits,
        )
        trainer.fit(Model(run), early, val.torch_loader(1, channels=1), ckpt_path=checkpoint)
        return trainer.global_rank

    steps = limits.get("limit_train_batches", 13)
    each = {"dirpath": FOLDER, "save_top_k": -1}
    savers = [
        ModelCheckpoint(filename="{step}", every_n_train_steps=1, **each),
        ModelCheckpoint(filename="{epoch}", save_on_train_epoch_end=True, **each),
        ModelCheckpoint(filename="validated-{epoch}", save_on_train_epoch_end=False, every_n_epochs=2, **each),
    ]
    rank = fit("unbroken", savers)
    files = {"end-of-epoch": "epoch=0", "mid-epoch": f"step={steps + 3}", "last-step": f"step={steps}"}
    for run, file in (files | {"after-validation": "validated-epoch=1"}).items():
        fit(run, checkpoint=FOLDER / f"{file}.ckpt")
    finish(rank)
    torch.distributed.barrier()  # the launcher is rank 0, and does not wait for the other


def lightning_late():
    lightning(builds_late=True)


def lightning_short():
    lightning(limit_train_batches=5)


def accelerate():
    from accelerate import Accelerator, skip_first_batches
    from torch.utils.data import DataLoader

    loader = training_loader()
    join(int(os.environ["RANK"]))
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    own_loop(training_loader, accelerator.prepare(loader), accelerator.wait_for_everyone)

    samples = val.torch_dataset(size=(8, None))
    batches = accelerator.prepare(DataLoader(samples, 6, collate_fn=samples.collate))
    gathered = [accelerator.gather_for_metrics(batch["index"]).tolist() for batch in batches]
    notes["gathered"] = [index for step in gathered for index in step]
    assert [batch["index"].tolist() for batch in skip_first_batches(batches, 2)] == [
        batch["index"].tolist() for batch in islice(batches, 2, None)
    ]
    finish(accelerator.process_index)


def hugging_face():
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self, run):
            super().__init__()
            self.run, self.layer = run, torch.nn.Conv2d(1, 1, 1)

        def forward(self, image, label, index, draw):
            if self.training:
                note(self.run, int(self.state().epoch + 1e-6), {"index": index, "draw": draw})
            return {"loss": self.layer(image / 255).mean(), "logits": index}

    class SetEpoch(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **others):
            samples.set_epoch(int(state.epoch or 0))

    join(int(os.environ["RANK"]))
    for run, step in ("unbroken", None), ("end-of-epoch", 13), ("mid-epoch", MID_EPOCH), ("no callback", MID_EPOCH):
        samples, model = train.torch_dataset(**SAMPLES), Model(run)
        arguments = TrainingArguments(
            FOLDER / run,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=6,
            num_train_epochs=EPOCHS,
            save_steps=1,
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, samples.collate, samples, val.torch_dataset(**SAMPLES))
        model.state = lambda trainer=trainer: trainer.state
        if run != "no callback":
            trainer.add_callback(SetEpoch())
        trainer.train(step and str(FOLDER / "unbroken" / f"checkpoint-{step}"))

    def gathered(results):
        notes["gathered"] = np.asarray(results.predictions).tolist()
        return {}

    trainer.compute_metrics, trainer.label_names = gathered, ["index"]
    trainer.evaluate()
    finish(arguments.process_index)


if __name__ == "__main__":
    globals()[TRAINER]()
