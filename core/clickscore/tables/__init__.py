"""Users' tables: finding, reading and writing them, and joining a log to its entity tables.

files.py      resolves paths, globs and s3:// addresses to local files
parts.py      which files in a folder hold rows
reader.py     `open_table`: any supported file or data frame, as chunks of named columns
formats/      a reader for each file format
dtypes.py     converts typed columns to the types of JSON
joins.py      joins a log to its entity tables, and looks up user x ad features
labels.py     parses a log's labels and weights
key_index.py  finds an entity's row by key, as of a time
writer.py     writes a table
"""
