"""Click counts that are gathered while the log is read, for the leakage gate (`gates.leakage`).

A feature that was computed from the log's own clicks gives itself away in the groups of rows that it was computed
over, such as all of a user's rows. So each module counts rows and clicks by one kind of group:

- `by_key`: each key of an entity table, for that table's columns.
- `by_pair`: each user x ad pair, for maps, lists and categories that say something of the row's own ad.
- `by_column`: each user, ad, pair and single row, for features that are columns of the log itself.

"User" and "ad" stand for whatever keys the schema has. Where groups are too many, those with the smallest hashes are
kept. That samples whole groups, never some of a group's rows, so the counts stay exact.
"""
