#!/bin/sh
# Put a real redis-server in FOLDER/bin, unless one is on PATH already. Usage: get-redis.sh FOLDER
set -eu
has() { command -v "$1" >/dev/null 2>&1; }
has redis-server && exit 0
folder=$(mkdir -p "$1" && cd "$1" && pwd)

for manager in micromamba mamba conda; do
    if has "$manager"; then
        echo "No redis-server found: installing conda-forge's into $folder/redis with $manager."
        if "$manager" create --yes --quiet --prefix "$folder/redis" --override-channels -c conda-forge redis-server; then
            mkdir -p "$folder/bin"
            ln -sf "$folder/redis/bin/redis-server" "$folder/bin/"
            exit 0
        fi
    fi
done
if has brew; then
    echo "No redis-server found: running 'brew install redis'."
    brew install redis
elif has apt-get; then
    # redis-tools has the program without the package that starts it as a system service.
    [ "$(id -u)" = 0 ] && sudo="" || sudo=sudo
    echo "No redis-server found: running '$sudo apt-get install redis-tools', and linking it into $folder/bin."
    $sudo apt-get update -qq
    $sudo apt-get install -qq -y redis-tools
    mkdir -p "$folder/bin"
    ln -sf "$(command -v redis-check-rdb)" "$folder/bin/redis-server"
else
    echo "No redis-server found, and no conda, brew or apt-get to get one. Install Redis 6 or later." >&2
    exit 1
fi
