"""The scoring service. It never imports torch."""
