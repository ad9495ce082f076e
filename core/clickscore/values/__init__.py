"""The grammar of raw values: what a cell, a JSON value or a Redis field means, the same on every path."""
