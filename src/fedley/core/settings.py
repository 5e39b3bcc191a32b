"""Every setting of a run, in the groups that the layers take. Each is also a flag and a Python argument."""

import re
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fedley.core.hub_models import is_pretrained
from fedley.core.stream_settings import FIFTHS, Seeded, StreamSettings
from fedley.core.validation import FrozenSettings

CROPS = ("crop", "crop-flip")
#: The settings that take a function or `module:name`, each with its built-in values.
FUNCTION_KEYS = {"loss": (), "optimizer": ("sgd", "adam", "adamw"), "augment": ("none", *CROPS)}


class ModelSettings(FrozenSettings):
    model: str = Field("mlp", description="A model's name, module:function, or hf:OWNER/NAME or a folder to fine-tune.")
    trainable: Literal["all", "head", "lora"] = Field(
        "all",
        description="What trains in a pretrained model: all, its head, or lora adapters, as in generation.",
    )
    lora_rank: int = Field(8, ge=1, le=1024, description="The rank of each LoRA adapter.")
    norm: Literal["batch", "group"] = Field(
        "batch", description="The ResNets' and the U-Net's normalisation: batch or group."
    )
    method: str = Field("fedavg", description="Parts joined by +, each a name or module:Class.")
    generator: str = Field("gaussian", description="The source of synthetic samples, for parts that use them.")
    memory: int = Field(200, ge=0, description="The real samples that a client may keep, for parts that replay.")

    @model_validator(mode="after")
    def _check_trainable(self) -> Self:
        if self.trainable != "all" and not is_pretrained(self.model):
            raise ValueError(
                f"trainable = {self.trainable} is for a pretrained model. Give --model hf:OWNER/NAME or its folder. "
                "In a model of your own, freeze weights with requires_grad_(False), or add adapters with peft."
            )
        return self


class TrainingSettings(FrozenSettings):
    rounds: int = Field(20, ge=1, description="Rounds in each stage.")
    epochs: int = Field(1, ge=1, description="Passes over a client's data each round.")
    local_steps: int | None = Field(None, ge=1, description="Steps a client takes each round, in place of epochs.")
    batch_size: int = Field(32, ge=1, description="Samples in a local step; 8 for generation and segmentation.")
    full_batches: bool = Field(
        False, description="With local_steps, fill each batch from the next pass, so that all clients do equal work."
    )
    lr: float = Field(
        0.05, gt=0, le=1e38, description="The local learning rate. Some models and targets have their own."
    )
    lr_schedule: Literal["constant", "cosine"] = Field(
        "constant", description="constant, or cosine: the rate falls toward 0 over each stage's rounds."
    )
    lr_decay: float = Field(1.0, gt=0, le=1, description="Multiplies the rate after each round of a stage.")
    loss: str | None = Field(None, description="module:name of a loss(outputs, labels), in place of the target's own.")
    optimizer: str = Field(
        "sgd",
        description="sgd, adam, adamw, or module:name of an optimizer(parameters, lr). It starts afresh in each round.",
    )
    momentum: float = Field(0.0, ge=0, lt=1, description="The momentum of local SGD.")
    weight_decay: float = Field(
        0.0,
        ge=0,
        description="Adds this times the parameters to each gradient; adamw takes it off the parameters instead.",
    )
    clip_norm: float | None = Field(None, gt=0, description="Scales each step's gradient down to this norm.")
    augment: str = Field(
        "none",
        description="none, crop (a random shift by up to an eighth), crop-flip (also mirrored at random), or "
        "module:name of an augment(inputs), or for segmentation an augment(inputs, masks).",
    )
    trainer: Literal["auto", "eager", "stacked", "compiled"] = Field(
        "auto", description="What takes the local steps: auto (the fastest that fits), eager, stacked or compiled."
    )
    precision: Literal["float32", "tf32", "bfloat16"] = Field(
        "float32", description="The arithmetic of local training: float32, tf32 (on NVIDIA GPUs) or bfloat16."
    )
    eval_every: int = Field(1, ge=1, description="Rounds between evaluations. A stage's end always has one.")
    score: str = Field(
        "auto", description="What a study ranks and tunes on, and a run shows first: auto, or a key of the summary."
    )
    score_on: Literal["test", "validation"] = Field(
        "test", description="test, or validation: a fifth of the training rows, with the test rows left out."
    )
    validation_fold: int = Field(0, ge=0, lt=FIFTHS, description="Which fifth that is, from 0 to 4.")

    @field_validator(*FUNCTION_KEYS)
    @classmethod
    def _check_function(cls, value: str | None, info: ValidationInfo) -> str | None:
        names = FUNCTION_KEYS[str(info.field_name)]
        if value is not None and value not in names and ":" not in value:
            raise ValueError(f"it should be {', '.join([*map(repr, names), 'a function'])} or module:name")
        return value

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"momentum is for sgd, and {self.optimizer} has its own. Leave one of the two out.")
        if self.full_batches and not self.local_steps:
            raise ValueError("full_batches needs local_steps, since an epoch ends where the data does. Add that.")
        return self


class ConditionSettings(Seeded):
    participation: float = Field(
        1.0, gt=0, le=1, description="The share of the clients with data that are asked each round."
    )
    dropout: float = Field(0.0, ge=0, le=1, description="The chance that an asked client does not answer.")
    outage: float = Field(0.0, ge=0, lt=1, description="The share of rounds in which a link is down, in bursts.")
    outage_length: float = Field(5.0, ge=1, description="The mean rounds that an outage lasts.")
    stragglers: float = Field(0.0, ge=0, le=1, description="The chance that a client takes only part of its steps.")
    noisy_clients: float = Field(0.0, ge=0, le=1, description="The share of clients with wrong labels.")
    label_noise: float = Field(0.5, gt=0, le=1, description="The chance that a noisy client's label is wrong.")
    rogue_clients: float = Field(0.0, ge=0, le=1, description="The share of clients that send noise as their update.")
    rogue_scale: float = Field(10.0, gt=0, description="The size of that noise, relative to the true update.")
    link_speed: float | None = Field(None, gt=0, description="A typical client's link in Mbit/s, for the clock.")
    compute_speed: float | None = Field(None, gt=0, description="The samples it trains on a second, for the clock.")
    speed_spread: float = Field(0.5, ge=0, le=10, description="The standard deviation of the clients' log speeds.")
    deadline: float | None = Field(None, gt=0, description="The simulated seconds that the server waits for a client.")

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        if self.deadline and not (self.link_speed or self.compute_speed):
            raise ValueError("A deadline needs a clock. Give link_speed or compute_speed too.")
        if self.outage > self.outage_length / (self.outage_length + 1):
            raise ValueError(
                f"Links cannot be down for {self.outage:.0%} of the rounds in bursts of {self.outage_length:g}. "
                "Lower outage, or raise outage_length."
            )
        return self


class ProxySettings(Seeded):
    proxy_size: int | None = Field(None, ge=1, description="The server's proxy samples; the whole reserve if unset.")
    proxy_alpha: float | None = Field(None, gt=0, description="Skews the proxy's labels, as alpha does a client's.")
    proxy_brightness: float | None = Field(
        None, ge=-1, le=1, description="Added to the proxy's pixels, as a share of their range."
    )
    proxy_data: str | None = Field(None, description="Another data set to draw the proxy from.")


class ExecutionSettings(FrozenSettings):
    workers: int | None = Field(None, ge=1, description="Single-threaded workers; every permitted core if unset.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    engine: Literal["local", "ray"] = Field("local", description="Where jobs run: local (this machine) or ray.")
    address: str | None = Field(
        None, description="For ray: the cluster's HOST:PORT, ray://HOST:PORT or auto; $RAY_ADDRESS if unset."
    )
    gpu_share: float | None = Field(
        None,
        ge=0.001,
        le=1,
        description="The share of a GPU for each run, or each Ray worker. If unset, a study goes by the memory.",
    )
    checkpoint_every: int | None = Field(
        None, ge=1, description="Rounds between checkpoints; if unset, as often as costs under 3% of the time."
    )
    tracker: Literal["tensorboard", "mlflow", "wandb"] | None = Field(
        None, description="Also log each round and the final scores to tensorboard, mlflow or wandb."
    )

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value):
            raise ValueError("it should be a device's name")
        return value

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        # With engine = "local" given, a cluster's config runs here as it is.
        if self.address and "engine" not in self.model_fields_set:
            raise ValueError("address is for a Ray cluster. Add --engine ray, or leave it out.")
        if self.engine == "ray" and self.device not in ("auto", "cpu", "cuda"):
            raise ValueError("On a cluster, Ray chooses each worker's GPU. Give --device auto, cpu or cuda.")
        return self


class Settings(ExecutionSettings, ProxySettings, ConditionSettings, TrainingSettings, ModelSettings, StreamSettings):
    """All of a run's settings. `runs/resolve.py` fills in those whose default depends on the data or the model."""


#: Where and how fast a run goes, and which score heads its report. These may change on resume.
EXECUTION_KEYS = ("score", *ExecutionSettings.model_fields)
PROXY_KEYS = tuple(key for key in ProxySettings.model_fields if key != "seed")
