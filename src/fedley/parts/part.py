"""The base class of every part of a method."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedley.parts.client import Client, Update
    from fedley.parts.server import Reply, Server
    from fedley.parts.state import Message
    from fedley.records.coefficients import Coefficients
    from fedley.training.network import Network, Outputs
    from fedley.training.samples import Batch, Samples

#: Hooks that one part of a method may hold at most.
ROLES = (
    *("objective", "local_passes", "weighting", "combine", "update", "round", "predictor", "task_predictor"),
    *("before_scoring", "generate", "select", "step_gradient", "coefficients"),
)
STEP_HOOKS = ("objective", "penalty", "step_gradient", "gradients", "after_step")
TRAINING_HOOKS = ("prepare", "data", "proximal", "correction", "local_passes", *STEP_HOOKS)
EXCHANGE_HOOKS = ("local_tensors", "server_tensors", "report", "upload", "upload_buffers", "rescale", "receive")
STAGE_HOOKS = ("check", "begin_stage", "begin_round", "send", "end_round", "end_stage", "end_task")
MODEL_HOOKS = ("adapt_model", "frozen_tensors", "scored_model")
HOOKS = tuple(dict.fromkeys((*ROLES, *TRAINING_HOOKS, *EXCHANGE_HOOKS, *STAGE_HOOKS, *MODEL_HOOKS, "kept")))

#: The order in which parts act on an update.
Phase = Literal["clip", "noise", "sparsify", "quantise"]
PHASES: tuple[Phase, ...] = get_args(Phase)

#: Gives a step's whole loss and its flat gradient, at the parameters that the client's model has when it is called.
Closure = Callable[[], tuple["Tensor", "Tensor"]]

ASSUMPTIONS = ("raw_replay", "proxy_data", "task_id", "pretrained", "extra_uploads", "generator", "leak")


class Part(BaseModel):
    """One piece of a method. Its fields are its settings, and it overrides only the hooks that it needs.

    A part never changes. What must last goes in `client.state` or `server.state`, which the engine moves
    between workers and saves. Where several parts use a hook, they run in the order of their names, so
    `a+b` is `b+a`. The `upload` hooks go by their `upload_phase` first.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    #: Its name in methods and settings; `MyPart` is `my-part` by default.
    name: ClassVar[str]
    #: It calls `client.generate`. The method then needs the run's generator.
    uses_generator: ClassVar[bool] = False
    #: Its `predictor` takes each client's state. Each client then has a model of its own.
    personal: ClassVar[bool] = False
    #: Its `round` has clients call `client.fit`. Other parts' training hooks then run.
    fits: ClassVar[bool] = False
    #: All data is trained on in one place. No other part may join it.
    pools: ClassVar[bool] = False
    #: It guards earlier tasks. A run of one stage warns of it.
    against_forgetting: ClassVar[bool] = False
    #: It tells old classes from new ones. It is refused where tasks are domains.
    needs_class_tasks: ClassVar[bool] = False
    #: It needs one class a sample. Generating and `needs_class_tasks` imply that.
    needs_one_class: ClassVar[bool] = False
    #: Its `objective` is built on `loss_of`. It can then take a loss of the user's own.
    wraps_loss: ClassVar[bool] = False
    #: It takes single samples' losses. A target whose loss compares samples, as survival's does, is refused.
    needs_sample_losses: ClassVar[bool] = False
    #: It compares models' logits, which generation does not give.
    needs_logits: ClassVar[bool] = False
    #: It reads a mean gradient off an update. It overrules a model's own optimiser, and refuses any but sgd.
    needs_sgd: ClassVar[bool] = False
    #: Its `combine` scores the clients' models. No part may then `rescale` them.
    scores_models: ClassVar[bool] = False
    #: Its server runs the whole model. It is refused where tensors are local.
    needs_whole_model: ClassVar[bool] = False
    #: All updates must come from `server.cohort`. It is refused beside an asynchronous part.
    needs_cohort: ClassVar[bool] = False
    #: Updates count equally, not by size. A part that holds `weighting` overrules that.
    counts_updates_equally: ClassVar[bool] = False
    #: Its `receive` needs `reply.delta`.
    receives_deltas: ClassVar[bool] = False
    #: Its server hears of the clients only by `server.total`, so masking can hide all that they send.
    made_of_sums: ClassVar[bool] = False
    #: Its defaults for the run's settings, such as `{"reserve": 0}`. What the user gives wins over them.
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    #: The run's settings that mean nothing to it. They keep their defaults whatever is given, so a study neither varies
    #: nor tunes them for it. `FitFromSums` in from_sums.py sets both for a part that needs no gradient descent.
    unused_settings: ClassVar[frozenset[str]] = frozenset()
    #: `secure` can join it: its `weighting` gives 1, its `rescale` can run on the client, and its `receive` can take
    #: the reports' mean by size in place of each report.
    takes_means: ClassVar[bool] = False
    #: The name of a part whose settings it shares. Its own win over those.
    follows: ClassVar[str | None] = None
    #: The keys of its server's state that `predictor` does not read. They reach no site, and no saved model.
    server_only: ClassVar[tuple[str, ...]] = ()
    #: When its `upload` runs: first if None, then clip, noise, sparsify and quantise.
    upload_phase: ClassVar[Phase | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", cls.__name__.strip("_")).lower()

    def assumptions(self) -> dict[str, str]:
        """Its needs beyond FedAvg, for the report, as key → sentence.

        The keys are raw_replay, proxy_data, task_id, pretrained, extra_uploads, generator and leak.
        """
        return {}

    def reveals(self) -> str | None:
        """What its clients send from which one sample can be rebuilt. Real sites must consent to it.

        It is a phrase such as "every sample's features". It need not name the update, class counts, or sums over five
        samples or more.
        """
        return None

    def kept(self, state: "Message") -> int:
        """How many real samples one client's state keeps."""
        return 0

    def conflict_with(self, other: "Part") -> str | None:
        """Why it cannot be joined with the other part, or None.

        The reason is a clause in lower case, such as "both choose the clients".
        """
        return None

    def frozen_tensors(self, model: "Network") -> Iterable[str]:
        """The names of parameters or modules that are neither trained nor sent."""
        return ()

    def server_tensors(self, model: "Network") -> Iterable[str]:
        """The names of frozen parameters that it changes on the server and must `send`.

        They become buffers.
        """
        return ()

    def adapt_model(self, module: "nn.Module") -> None:
        """Changes the new module in place, once.

        Its `state_dict` must still give the same outputs in the plain module.
        """

    def local_tensors(self, model: "Network") -> Iterable[str]:
        """The names of tensors or modules that each client keeps for itself."""
        return ()

    # On a client, in the order in which they run.

    def prepare(self, client: "Client") -> None:
        """Runs before training, which goes on from `client.model` as it leaves it.

        It may train, by `client.train` or by its own `backward` inside `with torch.enable_grad():`.
        """

    def data(self, client: "Client", samples: "Samples") -> "Samples":
        """The samples to train on, given those that the other parts have chosen so far."""
        return samples

    def proximal(self, client: "Client") -> float:
        """μ, to add (μ/2)·‖parameters − received‖² to the loss at no cost in speed."""
        return 0.0

    def correction(self, client: "Client") -> "Tensor":
        """A flat tensor to add to every gradient, at no cost in speed.

        It is as long as the parameters, or as their shared part.
        """
        raise NotImplementedError

    def local_passes(self, client: "Client") -> Sequence[Iterable[str]]:
        """Role: lists of names. The client trains once for each, moving only those tensors."""
        raise NotImplementedError

    def objective(self, client: "Client", batch: "Batch", outputs: "Outputs") -> "Tensor":
        """Role: the loss, in place of the target's own."""
        raise NotImplementedError

    def penalty(self, client: "Client", batch: "Batch", outputs: "Outputs") -> "Tensor":
        """A term to add to the loss."""
        raise NotImplementedError

    def step_gradient(self, client: "Client", closure: Closure) -> "Tensor":
        """Role: a step's gradient from several passes, as in `fedsam`.

        `closure()` returns the step's loss and flat gradient at the model's present parameters, which this hook must
        put back if it moves them. The loss has the objective and every part's penalty, proximal term and correction,
        but no weight decay. Each call meets the same batch and random draws, and only the first moves batch norm
        statistics. The simulated clock allows for two calls.
        """
        raise NotImplementedError

    def gradients(self, client: "Client", gradient: "Tensor") -> None:
        """Changes each step's flat gradient in place."""

    def after_step(self, client: "Client") -> None:
        """Runs after each local step."""

    def report(self, client: "Client") -> "Message | None":
        """Runs after training. What it returns travels with the update, to this part's `receive`."""
        return None

    def upload(self, client: "Client", delta: "Tensor") -> "Tensor":
        """The change in the parameters to send, given the trained one: for clipping, noise or rescaling."""
        return delta

    def upload_buffers(self, client: "Client", delta: "Tensor") -> "Tensor":
        """The change to send in the float buffers, such as batch norm statistics.

        If a part has `upload` without this hook, Fedley warns that the buffers travel as they are. It refuses a part of
        the phase "noise" if the model moves parameters without gradients.
        """
        return delta

    def before_scoring(self, client: "Client") -> None:
        """Role: makes `client.model` the personal model to score or save, for that moment only."""

    def end_task(self, client: "Client") -> None:
        """Runs as a stage ends, on every client with data in it."""

    def generate(self, client: "Client", label: int, count: int) -> "Tensor | None":
        """Role: standardised synthetic inputs of a class, or None, for `--generator`."""
        raise NotImplementedError

    # On the server.

    def check(self, server: "Server") -> None:
        """Raises `Refused` if the run cannot work, before anything is written."""

    def begin_stage(self, server: "Server") -> None:
        """Runs before a stage's first round."""

    def select(self, server: "Server") -> Iterable[int]:
        """Role: the clients to ask, in place of the draw in `server.cohort`, as in `oort`.

        It may choose none. It may poll candidates with `server.ask`, which costs traffic and simulated time. A polled
        client that then trains does not download the model again.
        """
        raise NotImplementedError

    def begin_round(self, server: "Server") -> None:
        """Runs once the cohort is drawn."""

    def send(self, server: "Server") -> "Message | None":
        """What this part's clients find in `client.inbox`."""
        return None

    def weighting(self, update: "Update") -> float:
        """Role: an update's weight, in place of its size. Weights are normalised; 0 leaves an update out."""
        raise NotImplementedError

    def rescale(self, update: "Update") -> float:
        """A factor for an update, applied once it is weighed."""
        return 1.0

    def receive(self, server: "Server", reply: "Reply") -> None:
        """Runs for each accepted update, in no promised order."""

    def combine(self, server: "Server", replies: "Sequence[Reply]") -> "tuple[Tensor, Sequence[float] | None]":
        """Role: `(delta, weights or None)` from every `reply.delta` at once, as in `median`."""
        raise NotImplementedError

    def update(self, server: "Server", delta: "Tensor") -> "Tensor":
        """Role: the step that the global parameters take, given the combined change."""
        raise NotImplementedError

    def round(self, server: "Server") -> None:
        """Role: the whole round, made of `server.ask` calls, as in `analytic`.

        The hooks for uploading, weighting and stepping then do not run.
        """
        raise NotImplementedError

    def end_round(self, server: "Server") -> None:
        """Runs after a round that accepted an update. It may change `server.model`."""

    def end_stage(self, server: "Server") -> None:
        """Runs after a stage's last round, before `end_task`."""

    def scored_model(self, server: "Server") -> None:
        """Makes `server.model` the model to score and save, for that moment only."""

    def predictor(self, model: "Network", state: "Message", inputs: "Tensor") -> "Tensor":
        """Role: class scores in place of the logits, from the server's state or a client's."""
        raise NotImplementedError

    def task_predictor(self, model: "Network", state: "Message", inputs: "Tensor", tasks: "Tensor") -> "Tensor":
        """Role: class scores given each input's task, reported beside `predictor`'s."""
        raise NotImplementedError

    def coefficients(self, state: "Message") -> "Coefficients":
        """Role: the table for coefficients.csv and the report, from the server's final state."""
        raise NotImplementedError

    def holds(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Part, hook)

    def _predict_all(self, model: "Network", state: "Message", samples: "Samples") -> "Tensor":
        """What `predictor` gives, for more samples than fit one pass."""
        return model.infer(samples, lambda inputs: self.predictor(model, state, inputs))

    def _refusal_beside(self, other: "Part") -> str | None:
        """The whole message for a conflict. Rules that are added here hold whatever `conflict_with` says."""
        reason = self.conflict_with(other)
        return reason and f"{self.name} and {other.name} cannot be joined, since {reason}. Keep one of them."
