"""The expert layer of a mixture-of-experts model."""

MOE = "moe"
