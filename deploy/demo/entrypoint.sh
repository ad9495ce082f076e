#!/bin/sh
# The entry point of Compose's servers. While the repository holds only the demo, it is served with its tables in
# memory. So the demo's records never enter Redis, and no other model is scored with them.
if [ "$1" = serve ] && [ "$(echo "$CLICKSCORE_REPOSITORY"/*/[0-9]*)" = "$CLICKSCORE_REPOSITORY/demo/1" ]; then
    echo '{"level": "info", "event": "serving only the demo; restart once the repository has a model of yours"}' >&2
    unset CLICKSCORE_REDIS
    here=$(dirname "$0")
    set -- "$@" --model demo --table "user=$here/users.csv" --table "ad=$here/ads.csv"
fi
exec clickscore "$@"
