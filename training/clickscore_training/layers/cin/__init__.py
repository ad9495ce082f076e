"""xDeepFM's Compressed Interaction Network."""
