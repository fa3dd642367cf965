"""Calls that do so little that a fixed cost would show."""

from functools import partial

from benchmarks.cliffs.rows import Row, check, measure
from benchmarks.harness import cold, warm
from benchmarks.jobs import EPOCHS, JOBS, Job, perceptron, resnet

RESNET = Job(resnet((64, 128, 256, 512), 1000), (3, 224, 224), 1, 20)
DEEP = Job(perceptron((*[16] * 200, 1), "tanh"), (16,), 32, 20)


def repeated_predict(job):
    check(ours := measure("ours:serve", job), theirs := measure("pytorch:serve", job))
    work = f"`predict` on a batch of {job.batch}, repeatedly"
    yield Row(work, ours.later / job.steps, "PyTorch", theirs.later / job.steps, "µs")


def further_fit(job):
    ours, theirs = measure("ours:fit", job, epochs=1, compile=None), measure("ours:jit", job)
    yield Row(f"A further `fit` of {job.steps} steps", ours.later, "Our `tl.jit` loop", theirs.later, "µs")


def do_nothing(epoch, logs):
    pass


def idle_callback(job):
    ours, theirs = (measure("ours:fit", job, callbacks=each).later / EPOCHS for each in ([do_nothing], []))
    yield Row(f"An epoch of {job.steps} steps with a callback that changes nothing", ours, "No callback", theirs, "µs")


def source_of_batches(job):
    ours, theirs = (measure(each, job, epochs=EPOCHS).later for each in ("ours:fit_batches", "ours:fit"))
    steps = EPOCHS * job.steps
    yield Row("A step of `fit` from a source of batches", ours / steps, "From arrays", theirs / steps, "µs")


def second_process(*names):
    for name in names:
        second, first = (each("benchmarks.overheads:first_call", "ours:fit", JOBS[name]) for each in (warm, cold))
        yield Row(f"First `fit` of {name}, warm cache", second, "Cold cache", first, "ms")


ROWS = {
    "resnet": partial(repeated_predict, RESNET),
    "further-fit": partial(further_fit, JOBS["tabular"]._replace(steps=20)),
    "callback": partial(idle_callback, DEEP),
    "source": partial(source_of_batches, JOBS["tabular"]),
    "second-process": partial(second_process, "tabular", "lenet"),
}
