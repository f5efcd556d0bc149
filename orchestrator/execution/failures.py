"""Classifies the exception that ends a trial."""

from orchestrator.execution.messages import TrialOutcome
from trainables.ops.errors import KernelFaultError, is_device_fault, is_out_of_memory


def classify_error(error: Exception, is_shared: bool = False) -> TrialOutcome:
    """Return `failed` if a retry cannot succeed, or else the outcome to retry on.

    If the process `is_shared`, a device fault may come from another pack.
    """
    if isinstance(error, KernelFaultError) or (is_shared and is_device_fault(error)):
        return "interrupted"
    return "out of memory" if is_out_of_memory(error) else "failed"
