#!/bin/sh
# Put the programs that the deployment tests use in FOLDER/bin. Usage: get-tools.sh FOLDER
# Needs micromamba, and Debian or Ubuntu: conda-forge's Prometheus comes without promtool.
set -eu
folder=$(mkdir -p "$1/bin" && cd "$1" && pwd)
[ -e "$folder/bin/promtool" ] && exit 0
echo "Installing SeaweedFS, nginx, Kustomize, Compose and k6 from conda-forge, and Prometheus from apt, into $folder."
micromamba create --yes --quiet --prefix "$folder/stack" --override-channels -c conda-forge \
    seaweedfs nginx kustomize docker-compose k6
for program in weed kustomize docker-compose k6; do
    ln -sf "$folder/stack/bin/$program" "$folder/bin/"
done
ln -sf "$folder/stack/sbin/nginx" "$folder/bin/"  # bin/nginx is a script that cannot be run through a link
cd "$folder"
apt-get download -qq prometheus 2>/dev/null || { apt-get update -qq && apt-get download -qq prometheus; }
apt-get download -qq promtool 2>/dev/null || true  # a package of its own from Debian 13 on
for package in ./*.deb; do
    dpkg --extract "$package" prometheus && rm "$package"
done
ln -sf "$folder/prometheus/usr/bin/prometheus" "$folder/prometheus/usr/bin/promtool" bin/
