"""Run by test_flower.py, under the loopback wrapper."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from loopback import only_inside
from same_updates import aggregate, standardised
from torch import nn
from torch.utils.data import DataLoader

import fedley
from fedley.core.data_settings import DataSettings
from fedley.data import load_dataset
from fedley.flower import FedLBW, fill

only_inside()

CLIENTS, ROUNDS = 5, 3
SPLIT = {"clients": CLIENTS, "alpha": 0.1, "reserve": 0.02}


def test_fashion_mnist_trains_and_each_aggregate_is_fedleys(tmp_path):
    whole = load_dataset(DataSettings(data="fashion-mnist"))
    pictures, labels = np.array(whole.train.inputs), np.array(whole.train.labels)
    data = {"x_train": pictures[:6000], "y_train": labels[:6000]}
    data |= {"x_test": np.array(whole.test.inputs), "y_test": np.array(whole.test.labels)}
    stream, inputs = fedley.stream(data=data, **SPLIT), standardised(pictures[:7000], data["x_train"])
    for client in range(CLIENTS):
        rows = stream.indices(client)
        np.savez(tmp_path / f"{client}.npz", inputs=inputs[rows].numpy(), labels=labels[rows])
    # The generator knows each class's mean among 1,000 pictures that no client holds.
    means = torch.stack([inputs[6000:][labels[6000:7000] == label].mean(0) for label in range(10)])

    def model(shape=None, outputs=10):
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, outputs))

    client_app, server_app, heard, results = ClientApp(), ServerApp(), {}, []

    @client_app.train()
    def train(message, context):
        client = int(context.node_config["partition-id"])
        own = np.load(tmp_path / f"{client}.npz")
        torch.manual_seed(client)
        filled = fill((own["inputs"], own["labels"]), 10, lambda label, n: means[label] + torch.randn(n, 1, 28, 28) / 2)
        network = model()
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimiser = torch.optim.SGD(network.parameters(), 0.05)
        for batch, classes in DataLoader(filled, 32, shuffle=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(batch), classes).backward()
            optimiser.step()
        metrics = MetricRecord(
            {"num-examples": filled.real_samples, "client": client, "made": len(filled) - filled.real_samples}
        )
        return Message(RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics}), reply_to=message)

    class Recording(FedLBW):
        def aggregate_train(self, server_round, replies):
            replies = sorted(replies, key=lambda reply: reply.content["metrics"]["client"])
            arrays, metrics = super().aggregate_train(server_round, replies)
            heard[server_round] = replies, arrays
            return arrays, metrics

    rows = stream.reserve_indices()
    strategy = Recording(model(), (inputs[rows], labels[rows]), fraction_evaluate=0, min_train_nodes=CLIENTS)
    torch.manual_seed(0)
    start = ArrayRecord(model().state_dict())

    @server_app.main()
    def serve(grid, context):
        results.append(strategy.start(grid, start, num_rounds=ROUNDS))

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"num_cpus": 1}}
    run_simulation(server_app, client_app, CLIENTS, backend_config=resources)

    def accuracy(arrays):
        network = model()
        network.load_state_dict(arrays.to_torch_state_dict())
        answers = network(standardised(data["x_test"], data["x_train"])).argmax(1).numpy()
        return (answers == data["y_test"]).mean()

    print(f"\naccuracy: {accuracy(start):.3f} at first, then {accuracy(results[0].arrays):.3f}")
    assert accuracy(start) < 0.3 < 0.65 < accuracy(results[0].arrays)

    settings = {"data": data, "model": model, **SPLIT}
    assert list(heard) == [1, 2, 3]
    for round, (replies, arrays) in heard.items():
        states = [reply.content["arrays"].to_torch_state_dict() for reply in replies]
        expected, shares = aggregate(tmp_path / f"round-{round}", states, method="fedlbw", **settings)
        found = dict(arrays.to_torch_state_dict())
        print(f"round {round}: differs by at most {max((found[key] - expected[key]).abs().max() for key in found):.1e}")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
        by_client = [strategy.weights[round][reply.metadata.src_node_id] for reply in replies]
        assert dict(enumerate(by_client)) == pytest.approx(shares, abs=1e-5)

    by_size, _ = aggregate(tmp_path / "fedavg", states, method="fedavg", **settings)
    assert max((found[key] - by_size[key]).abs().max() for key in found) > 1e-3
    simulated = fedley.run(**settings, method="fedeas", rounds=1, workers=1, out=tmp_path / "fedeas", quiet=True)
    assert sum(reply.content["metrics"]["made"] for reply in replies) == simulated.summary["synthetic_samples"] > 0
