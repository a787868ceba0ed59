"""Table sets, and cached, quantized and dynamic tables."""
