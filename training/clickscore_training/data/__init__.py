"""Turns an experiment's files into encoded rows on disk, in bounded memory.

`click_log` reads and joins the files, and `split` says which split a row is in. `preprocess` makes two passes. The
first parses the rows, counts their values (`vocabulary`) and puts them aside (`spill`). The second encodes them into
`shards`, from which a `train_set` draws batches. The spill and the shards each keep vectors in a `vector_file`.
`conversion_split` then says which of the shards' clicks validate conversions.
"""
