"""Steps that use a few rows of a large table. With Adam our table is `sparse=True`; with SGD it is a plain one."""

from functools import partial

from benchmarks.cliffs.rows import Row, check, measure
from benchmarks.jobs import EPOCHS, Job, lookup

TABLE = Job(lookup(1_000_000, 32), (1,), 1024, 200)


def train(job):
    theirs = measure("pytorch:eager", job)
    rival = "PyTorch, sparse", theirs.later / job.steps, "µs"
    check(ours := measure("ours:jit", job), theirs)
    yield Row("`tl.jit`, a step", ours.later / job.steps, *rival)
    yield Row("`fit`, a step", measure("ours:fit", job, compile=None).later / (EPOCHS * job.steps), *rival)


ROWS = {f"table-{name}": partial(train, TABLE._replace(optimizer=name)) for name in ("sgd", "adam")}
