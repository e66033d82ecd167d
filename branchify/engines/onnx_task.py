"""What the outputs of an ONNX file mean, where the file does not say."""

from pathlib import Path

from torch import Tensor

from branchify.core.endings import Ending, ending_of, within_zero_and_one
from branchify.core.task import Task


def task_in_graph(path: Path, outputs: Tensor) -> Task:
    # The graph is slow to read, and can only matter if the values look like probabilities.
    return Task().with_ending(_ending(path) if within_zero_and_one(outputs) else None, outputs)


def _ending(path: Path) -> Ending | None:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    makers = {name: node for node in graph.node if node.op_type != "Constant" for name in node.output}
    if graph.output[0].name not in makers:
        return None
    return ending_of(
        graph.output[0].name,
        lambda value: makers[value].op_type,
        lambda value: [source for source in makers[value].input if source in makers],
    )
