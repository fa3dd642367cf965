"""Access to the global batch, of which a data-parallel process holds only a shard."""

from tinygrad_lite import random
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.state import Mode


class Batch:
    """A batch held by one process. `tinygrad_lite.distributed` has a subclass for a sharded one."""

    def count(self, local: int) -> int:
        """The global count that corresponds to a count over the local rows."""
        return local

    def mean(self, local_mean: Value) -> Value:
        """The global mean, given the mean over the local rows."""
        return local_mean

    def uniform(self, shape: Shape) -> Tensor:
        """Uniform random numbers in [0, 1) for the local rows."""
        return random.random(shape)


current_batch = Mode("current_batch", default=Batch())
