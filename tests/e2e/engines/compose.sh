#!/bin/bash
# For start_engine.sh. Brings a project up, restarts it and takes it down.
# shellcheck disable=SC2154 # that sets the variables
cat >compose.yaml <<'END'
name: shop
x-common: &common
  image: localhost/web
  runtime: runxc
  pull_policy: never
  mem_limit: 256m
  cpus: 1
  stop_grace_period: 2m
services:
  database:
    <<: *common
    volumes: [/usr:/usr:ro, /lib:/lib:ro, /lib64:/lib64:ro, data:/data]
    command: redis-server --dir /data --appendonly yes --protected-mode no
    healthcheck: {test: [CMD, redis-cli, ping], interval: 5s, timeout: 1m, retries: 30}
  web:
    <<: *common
    depends_on: {database: {condition: service_healthy, restart: true}}
    ports: [127.0.0.1:8080:80]
    command:
      - sh
      - -ec
      - |
        until printf 'incr starts\r\nquit\r\n' | nc database 6379 | grep -o '[0-9]*' >/tmp/index.html; do sleep 1; done
        httpd -h /tmp; trap exit TERM; sleep 1d & wait
    healthcheck: {test: [CMD, wget, -qO-, 127.0.0.1], interval: 5s, timeout: 1m, retries: 30}
volumes: {data: {}}
END
compose() { newer/libexec/docker/cli-plugins/docker-compose --progress quiet "$@"; }

compose up --wait
[ "$(fetch)" = 1 ]
compose exec database grep calls_trapped /proc/xlibos/stats
compose restart
compose up --wait
[ "$(fetch)" = 2 ]
compose down
compose up --wait
[ "$(fetch)" = 3 ]
compose down --volumes
[ -z "$(engine ps --all --quiet)$(engine volume ls --quiet)" ]
