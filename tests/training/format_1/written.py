"""The run in the files beside this one, which this script wrote at commit 1a6c477. Never write them again."""

import json
from pathlib import Path

import numpy as np

import tinygrad_lite as tl
from tinygrad_lite import nn, optim

FOLDER = Path(__file__).parent
# Some rows are there twice.
X = np.sin(np.arange(180.0) ** 2).reshape(60, 3)[np.arange(60) % 45]
LABELS = X.argmax(axis=1)


def start(seed):
    tl.seed(seed)
    model = nn.Sequential(nn.Dense(3, 4, "tanh"), nn.BatchNorm(4), nn.Dropout(0.2), nn.Dense(4, 3)).astype(np.float64)
    model[0].freeze()
    return model, optim.Adam(model.parameters(), lr=optim.schedules.warmup(0.1, 3))


def train(model, optimizer, epochs, **options):
    callbacks = [
        tl.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
        tl.callbacks.EarlyStopping(),
        lambda epoch, logs: epoch == 1 and model[0].unfreeze(),
    ]
    options |= {"batch_size": 15, "validation_split": 0.25, "class_weight": "balanced", "callbacks": callbacks}
    return tl.fit(model, X, LABELS, loss="cross_entropy", optimizer=optimizer, epochs=epochs, verbose=False, **options)


if __name__ == "__main__":
    model, optimizer = start(7)
    train(model, optimizer, 3, checkpoint=FOLDER / "checkpoint.safetensors")
    tl.save(FOLDER / "model.safetensors", model)
    tl.save(FOLDER / "with_optimizer.safetensors", model, optimizer)
    expected = {"prediction": tl.predict(model, X[:4]).tolist()}
    model, optimizer = start(7)
    expected["history"] = train(model, optimizer, 6)
    expected["weights"] = {name: value.tolist() for name, value in model.state_dict().items()}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
