"""How a custom call reaches XLA: its registration, its devices and its errors."""
