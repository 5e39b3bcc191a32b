"""Flower's client. It is a module of its own so that each actor keeps its data and model between messages."""

from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from benchmarks.contenders.job import Job
from benchmarks.contenders.training import Samples, initial_model, local_optimiser, shard_rows, train_epoch


class Trainer:
    def __init__(self, job: Job) -> None:
        torch.set_num_threads(1)
        self.job = job
        self.model = initial_model(job)
        self.optimiser = local_optimiser(self.model.parameters(), job.lr)
        self.samples = Samples(job, "train")
        self.shards = shard_rows(job)

    def train(self, arrays: ArrayRecord, shard: int) -> RecordDict:
        rows = self.shards[shard]
        self.model.load_state_dict(arrays.to_torch_state_dict())
        train_epoch(self.model, self.optimiser, self.samples.shuffled(rows), self.job.batch_size)
        metrics = MetricRecord({"num-examples": len(rows)})
        return RecordDict({"arrays": ArrayRecord(self.model.state_dict()), "metrics": metrics})


@cache
def trainer(job_file: str) -> Trainer:
    return Trainer(Job.load(Path(job_file)))


def get_ready(message: Message, context: Context) -> Message:
    trainer(message.content["config"]["job"])
    return Message(RecordDict(), reply_to=message)


def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    return Message(trainer(config["job"]).train(message.content["arrays"], config["shard"]), reply_to=message)


app = ClientApp()
app.query()(get_ready)
app.train()(train)
