"""The model registry: stored versions, and the rollout state that says which of them take traffic.

policy.py      decides which versions take traffic, for commands and servers alike
rollout.py     the state that the policy reads: pin, canary, shadow, and promoted and withdrawn versions
repository.py  stores bundles and that state
claims.py      gives out version numbers
catalog.py     one model's versions as a command sees them, with the checks that a server would run
operations.py  the `clickscore models` commands that change the state
listing.py     `clickscore models list`
status.py      a version's state in words
"""
