"""The training loop, its two stages and what they stand on."""
