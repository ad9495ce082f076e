#!/bin/sh
# Write requirements.lock: the newest versions that pyproject.toml allows, with every extra. PyTorch's stays as it is.
set -eu
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet "$(grep '^torch==' requirements.lock)"
"$venv/bin/pip" install --quiet --editable '.[dev]'
{
    echo "# pip constraints for make, CI and the Dockerfile. Written by \`make lock\`."
    # PyTorch comes in a build for each device, and each build pins its own CUDA libraries.
    "$venv/bin/pip" freeze --exclude-editable | sed 's/+.*//' | grep -Ev '^(nvidia|cuda|triton)[-_=]'
} > requirements.lock
