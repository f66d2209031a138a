"""Prints reference.json: what PyTorch's optimizers make of the same weights and gradients."""

import json

import torch

CASES = [
    ({"name": "sgd"}, torch.optim.SGD, {}),
    ({"name": "sgd", "momentum": 0.9}, torch.optim.SGD, {"momentum": 0.9}),
    ({"name": "adagrad"}, torch.optim.Adagrad, {}),
    ({"name": "adadelta"}, torch.optim.Adadelta, {}),
    ({"name": "rmsprop"}, torch.optim.RMSprop, {}),
    ({"name": "rmsprop", "momentum": 0.5, "smoothing": 0.7}, torch.optim.RMSprop, {"momentum": 0.5, "alpha": 0.7}),
    ({"name": "adam"}, torch.optim.Adam, {}),
    ({"name": "adam", "momentum": 0, "epsilon": 0.1}, torch.optim.Adam, {"betas": (0.0, 0.999), "eps": 0.1}),
    ({"name": "adamw"}, torch.optim.AdamW, {}),
    ({"name": "adamax"}, torch.optim.Adamax, {}),
]
FIRST = [0.5, -2.0, 0.0, 3.0]
GRADIENTS = [[1.5, -0.25, 0.0, 0.001], [-3.0, 0.125, 0.0, 0.002], [0.0, 0.75, 2.0, 0.003], [0.5, 0.5, -0.1, 0.0]] * 2
RATES = [0.1, 0.1, 0.3, 0.05, 0.05, 0.2, 0.0, 0.1]

cases = []
for settings, kind, options in CASES:
    for decay, clip in [({}, {}), ({"weight_decay": 0.25}, {"clip": 0.6})]:
        weights = torch.tensor(FIRST, dtype=torch.float64, requires_grad=True)
        optimizer = kind([weights], **options, **decay)
        for gradient, rate in zip(GRADIENTS, RATES, strict=True):
            weights.grad = torch.tensor(gradient, dtype=torch.float64)
            if clip:
                torch.nn.utils.clip_grad_value_(weights, clip["clip"])
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        cases.append(json.dumps({"optimizer": settings | decay | clip, "last": weights.tolist()}))
head = json.dumps({"torch": torch.__version__, "first": FIRST, "gradients": GRADIENTS, "rates": RATES})
print(head[:-1] + ', "cases": [\n' + ",\n".join(cases) + "\n]}")
