"""What a raw value means: the same for a table's cell, a request's JSON and a Redis field.

A *rule* is a function that parses one raw value. Most have a bulk form for a column, which gives the same results.

grammar.py  which rule each feature type uses, for each bundle format
scalars.py  rules for categories, keys, numbers and maps
lists.py    the rule for lists
format1.py  the rule for lists in format 1 bundles
vectors.py  the rule for vectors
times.py    the rule for times
dates.py    whether a column's dates put the day or the month first
hashing.py  values as 64-bit hashes, which vocabularies and joins use in place of text
chunks.py   `Chunk`, some rows of a table, which applies a rule to a column
names.py    matching column names despite case and spaces
"""
