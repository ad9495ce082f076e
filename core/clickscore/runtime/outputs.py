"""The names of a model graph's outputs."""

LOGIT = "logit"  # of a click
PROBABILITY = "probability"  # of a click, for other runtimes: see `session.probabilities`
CONVERSION_LOGIT = "conversion_logit"  # of a conversion given a click; only with `data.conversion`

# What each logit's probability is called in a file of scores, and in an explanation.
SCORE_NAMES = {LOGIT: "score", CONVERSION_LOGIT: "conversion"}
