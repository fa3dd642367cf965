"""Six optimizers teach a 2-4-1 network to add and to multiply, from ten rows."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

RATES = {
    optim.GradientDescent: 0.1,
    optim.SGD: 0.02,
    optim.MomentumSGD: 0.005,
    optim.AdaGrad: 0.1,
    optim.RMSprop: 0.003,
    optim.Adam: 0.01,
}
# Each task's function, and the step between its validation rows. These leave the line that the training rows lie on,
# so their error shows how little ten such rows can teach.
TASKS = {"sum": (np.sum, (0.15, 0.12)), "product": (np.prod, (0.15, 0.1))}


def train(kind, function, validation_step, seed):
    x, x_validation = np.outer(range(10), (0.1, 0.2)), np.outer(range(10), validation_step)
    tl.seed(seed)
    model = nn.MLP([2, 4, 1])
    return tl.fit(
        model,
        x,
        function(x, axis=1),
        loss=losses.mse,
        optimizer=kind(model.parameters(), lr=RATES[kind]),
        epochs=500,
        batch_size=None if kind.full_batch else 2,
        validation_data=(x_validation, function(x_validation, axis=1)),
        verbose=False,
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", default="optimizers.png", help="where to save the curves")
parser.add_argument("--seeds", type=int, default=9, help="each curve is the median of this many runs")
arguments = parser.parse_args()
if arguments.seeds < 1:
    parser.error("--seeds must be at least 1")

figure, panels = plt.subplots(2, 2, figsize=(11, 7), sharex=True, layout="tight")
print(f"{'task':8} {'optimizer':16} {'training':>9} {'validation':>11}  compiled   (median error over the seeds)")
for (task, (function, step)), row in zip(TASKS.items(), panels, strict=True):
    for kind in RATES:
        runs = [train(kind, function, step, seed) for seed in range(arguments.seeds)]
        curves = [np.median([run[name] for run in runs], axis=0) for name in ("loss", "val_loss")]
        compiled = all(run.compiled for run in runs)
        print(f"{task:8} {kind.__name__:16} {curves[0][-1]:9.2e} {curves[1][-1]:11.2e}  {compiled}")
        for panel, curve, name in zip(row, curves, ("training", "validation"), strict=True):
            panel.semilogy(curve, label=kind.__name__)
            panel.set(title=f"{task}: {name} error", xlabel="epoch")
panels[0, 0].legend()
figure.savefig(arguments.plot)
print(f"Saved {arguments.plot}")
