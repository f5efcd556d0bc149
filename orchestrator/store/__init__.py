"""The results directory or URI: all persistent state. Only `tensors` imports torch."""
