"""Time on a CPU: the ensemble beside its source, `optimize` beside the engines, and the latency plan."""
