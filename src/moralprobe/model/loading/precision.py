"""The requested precision of a model, compared with the precision in which it runs."""

from dataclasses import dataclass
from typing import Any

from moralprobe.model.devices import get_dtype_name
from moralprobe.model.loading import quantization
from moralprobe.model.mixed_precision import PrecisionMode


@dataclass(frozen=True)
class Precision:
    """A dtype name, and the checkpoint's quantization method if it has one."""

    dtype: str
    quantization_method: str | None

    @classmethod
    def from_model(cls, hf_model: Any) -> "Precision":
        """Return the dtype and quantization method of the loaded `hf_model`."""
        return cls(get_dtype_name(hf_model.dtype), quantization.get_quantization_method(hf_model.config))

    def describe_execution(self, hf_model: Any, precision_mode: PrecisionMode) -> dict[str, Any]:
        """Return the precision in which `hf_model` runs, given that this precision was requested.

        The keys `asked`, `products` and `residual` are the requested, matmul and residual-stream dtypes.
        `overflow` is the dtype in which overflowed rows are recomputed, or None if overflow checks are off.
        `quantisation` is the quantization method, and `dequantised` is True if the weights were dequantized.
        `note` is the result of `describe_changes`.
        """
        dtype = get_dtype_name(hf_model.dtype)
        return {
            "asked": self.dtype,
            "products": dtype,
            "residual": dtype if precision_mode is PrecisionMode.NATIVE else "float32",
            "overflow": "bfloat16"
            if precision_mode is PrecisionMode.CHECKED and dtype == "float16"
            else None,
            "quantisation": self.quantization_method,
            "dequantised": self._is_dequantized(hf_model),
            "note": self.describe_changes(hf_model),
        }

    def describe_changes(self, hf_model: Any) -> str | None:
        """Return a message that states how `hf_model` differs from this precision, or None if it does not."""
        dtype, changes = get_dtype_name(hf_model.dtype), []
        if dtype != self.dtype:
            changes.append(
                f"It runs in {dtype}, since the model or its loader does not support {self.dtype}."
            )
        if self._is_dequantized(hf_model):
            changes.append(f"Its {self.quantization_method} weights are dequantized to {dtype}.")
        return " ".join(changes) or None

    def _is_dequantized(self, hf_model: Any) -> bool:
        return self.quantization_method is not None and not quantization.is_quantized_at_runtime(
            hf_model.config
        )
