"""Cases that Hypothesis draws."""
