"""Raw values in, embedding rows out: the one encoder of training, offline scoring and the service."""
