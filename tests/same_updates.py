"""What Fedley's own engine makes of models that were trained elsewhere."""

import torch
from toys import run, weights_of

from fedley import Part


def aggregate(out, states, **settings):
    """One round in which client k hands in `states[k]`. Returns the new model and each client's share."""

    class HandingIn(Part):
        @torch.no_grad()
        def report(self, client):
            client.model.module.load_state_dict(states[client.id])

    ended = run(out, **settings | {"method": [settings["method"], HandingIn()]})
    return weights_of(ended), dict(zip(ended.rounds[0]["returned"], ended.rounds[0]["weights"], strict=True))


def standardised(inputs, like):
    """By the statistics of `like`, as the engine does for one channel."""
    like = torch.tensor(like, dtype=torch.float64)
    return (torch.tensor(inputs, dtype=torch.float32) - like.mean().float()) / like.std(correction=0).float()
