"""What layers need to know about the whole batch, of which a process may hold only some rows."""

from tinygrad_lite import random
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.state import Mode


class Batch:
    """A batch that is all here. `tinygrad_lite.distributed` has a subclass for one that is spread over processes."""

    def count(self, here: int) -> int:
        """How many of something the whole batch has, if its rows here have this many."""
        return here

    def mean(self, mean_here: Value) -> Value:
        """A mean over the whole batch, from that over its rows here."""
        return mean_here

    def uniform(self, shape: Shape) -> Tensor:
        """The random numbers in [0, 1) that belong to the rows here."""
        return random.random(shape)


current_batch = Mode("current_batch", default=Batch())
