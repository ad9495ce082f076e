"""The bundle: one version of a model as it is stored, and opened for scoring."""
