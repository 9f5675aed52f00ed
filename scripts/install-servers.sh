#!/bin/sh
# Installs the programs that the tests start, where they are missing and Debian's packages can be had.
# Tests whose program is still missing are skipped, with the reason; with CI set they fail.
set -eu

missing=""
command -v redis-server >/dev/null || missing="$missing redis-server"
command -v rabbitmq-server >/dev/null || [ -x /usr/lib/rabbitmq/bin/rabbitmq-server ] || missing="$missing rabbitmq-server"
command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
command -v chromium >/dev/null || missing="$missing chromium"
command -v dot >/dev/null || missing="$missing graphviz"
command -v openssl >/dev/null || missing="$missing openssl"
[ -n "$missing" ] || exit 0

skip() {
    echo "Not installed:$missing ($1). The tests that need them will be skipped."
    exit 0
}

command -v apt-get >/dev/null || skip "this system has no apt-get"
sudo=""
if [ -t 0 ]; then
    printf 'Some tests need these Debian packages:%s. Install them? [y/N] ' "$missing"
    read -r answer
    case "$answer" in [yY]*) ;; *) skip "as you chose" ;; esac
    [ "$(id -u)" = 0 ] || sudo="sudo"
elif [ "$(id -u)" != 0 ]; then
    [ -n "${CI:-}" ] || skip "that needs root"
    sudo="sudo -n"
fi
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing fonts-dejavu-core
