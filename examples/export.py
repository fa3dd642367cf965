"""Train a classifier of handwritten digits, export it to digits.onnx, and run that file."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

digits = load_digits()
images = (digits.images[:, None] / 16).astype(np.float32)
x, x_test, y, y_test = train_test_split(images, digits.target, stratify=digits.target, random_state=0)

tl.seed(0)
model = nn.Sequential(nn.Conv2d(1, 16, 3), tl.relu, nn.MaxPool2d(2), nn.Flatten(), nn.Dense(144, 10))
optimizer = optim.Adam(model.parameters(), lr=0.01)
tl.fit(model, x, y, loss=losses.cross_entropy, optimizer=optimizer, epochs=10, verbose=False)

# One row shows the shapes and dtypes. The file takes batches of other sizes too.
tl.export_onnx("digits.onnx", model, x[:1])

# To deploy it, use onnxruntime.InferenceSession, which is called in the same way and is far quicker.
(logits,) = ReferenceEvaluator("digits.onnx").run(None, {"input": x_test})
print(f"Accuracy of the file on {len(y_test)} held-out digits: {np.mean(logits.argmax(axis=1) == y_test):.1%}")
print(f"Largest difference from tl.predict: {np.abs(logits - tl.predict(model, x_test)).max():.1e}")
