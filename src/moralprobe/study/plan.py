"""The cost estimate of a run."""

from dataclasses import dataclass
from pathlib import Path

# Memory for the libraries, the activations of one packed batch, and the sampler's KV cache.
WORKING_MEMORY_BYTES = 3 * 2**29


@dataclass(frozen=True)
class Plan:
    """The remaining work of a run. Counts include only uncached inputs, except for `prompts`.

    Attributes:
        blocks: The number of decoder layers.
        width: The hidden size.
        out: The output directory.
        rows: The row count of each task.
        stages: The stages to compute.
        reused: The stored stages that are still valid.
        replaced: The stored stages that the run will overwrite.
        example: One prompt, decoded from the model's input tokens.
        prompts: The number of distinct inputs, cached or not.
        nodes: The token count with shared prefixes counted once.
        seconds: A rough upper estimate of the run time, or None if `device` is not on this machine.
        costs: The (minimum, maximum) seconds of each stage, which differ if its work depends on earlier
            results. A shared forward pass is attributed to the first stage that needs it. Empty if `seconds`
            is None.
    """

    model: str
    dtype: str
    device: str
    blocks: int
    width: int
    out: Path
    rows: dict[str, int]
    notes: list[str]
    stages: list[str]
    reused: list[str]
    replaced: list[str]
    example: str
    prompts: int
    new_prompts: int
    tokens: int
    nodes: int
    disk_bytes: int
    memory_bytes: int
    seconds: float | None
    costs: dict[str, tuple[float, float]]
