"""`clickscore init`: from a team's own files to an experiment file."""
