"""`clickscore compare`: several models and seeds on the same encoded rows."""
