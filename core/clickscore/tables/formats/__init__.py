"""A reader for each file format. `_open_format` in tables/reader.py chooses among them.

base.py        `FormatReader`, the interface
parquet.py     Parquet
frames.py      pandas and Polars data frames
json_lines.py  JSON Lines
delimited.py   CSV, TSV and the like
headers.py     finds delimited text's separator and header
quotes.py      parses delimited lines with irregular quoting
text.py        decompresses a text file and cuts it into blocks of lines
"""
