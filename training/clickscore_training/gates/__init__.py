"""Quality gates: the checks that decide whether a new version may go live."""
