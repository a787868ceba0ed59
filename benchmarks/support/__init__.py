"""What the benchmark scripts share: cases, inputs, reference results, timers and reports."""
