# DATA=/directory/with/job.toml RUN_AS=$(id -u) docker compose -f deploy/compose.yaml run --rm job
# In job.toml, set cluster.scheduler to tcp://scheduler:8786. No port is published: any client of
# a Dask scheduler can execute arbitrary code on its workers.
name: mrhmm-geo

x-common: &common
  image: mrhmm-geo:0.2.0
  pull_policy: never
  init: true
  user: "${RUN_AS:-10001}"
  cap_drop: [ALL]
  environment:
    DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED: "False"
    DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL: 500ms
  volumes: ["${DATA:?Set DATA to the directory that contains job.toml}:/data"]

services:
  scheduler:
    <<: *common
    command: dask scheduler --port 8786 --no-dashboard

  worker:
    <<: *common
    command: dask worker tcp://scheduler:8786 --nthreads 2 --no-dashboard --death-timeout 120
    depends_on: [scheduler]
    restart: unless-stopped
    deploy: {replicas: 2}

  job:
    <<: *common
    command: timeout --kill-after 1m 22h mrhmm-geo run /data/job.toml
    depends_on: [worker]
    profiles: [job]
