"""Quality gates: the checks that decide whether a new version may go live, or is published but held.

`verdict` runs them all. `checks` looks at the model's predictions and schema, and `leakage` at its features.
`conversions` applies both to the conversion output.
"""
