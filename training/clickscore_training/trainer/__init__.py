"""Training one model: `trainer.py` directs a run, `loop.py` runs its epochs, and the other modules serve those two."""
