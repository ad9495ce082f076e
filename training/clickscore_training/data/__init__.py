"""From an experiment's files to encoded rows on disk, in bounded memory."""
