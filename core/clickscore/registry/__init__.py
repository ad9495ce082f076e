"""The model registry: stored versions, and the rollout state that says which of them take traffic."""
