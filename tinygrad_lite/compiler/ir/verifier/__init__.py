"""What is legal at each stage. The tests enforce it after every pass; normal compiling does not."""

from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.graph import Graph
from tinygrad_lite.compiler.ir.steps import MemoryPlan, Stage
from tinygrad_lite.compiler.ir.verifier.graphs import verify_graph
from tinygrad_lite.compiler.ir.verifier.memory import verify_memory
from tinygrad_lite.compiler.ir.verifier.steps import verify_steps


def verify(name: str, stage: Stage) -> None:
    """Raise an AssertionError that names the stage and the rule, if the IR breaks one."""
    try:
        if isinstance(stage, Graph):
            verify_graph(stage)
        elif isinstance(stage, MemoryPlan):
            verify_memory(stage)
            if stage.sizes is not hint:  # The steps have so far been verified for the hints alone.
                verify_steps(stage.steps, stage.sizes)
        else:
            verify_steps(stage)
    except AssertionError as error:
        error.add_note(f"The IR is invalid at the stage {name!r}.")
        raise
