# Written by `banditfleet compose`.
#
#   docker compose up               plays the scenario and shows every container's log
#   docker compose run --rm agent   does the same, and its exit code is the run's
#
# The run is recorded under runs/, and all containers stop by themselves when it ends.
# A mount's `z` lets the containers use it under SELinux, and does nothing elsewhere.

x-service: &service
  image: banditfleet:${COMPOSE_PROJECT_NAME:-latest}
  pull_policy: never
  init: true
  user: "10001:10001"
  cap_drop: ["ALL"]
  security_opt: ["no-new-privileges:true"]

x-client: &client
  <<: *service
  environment:
    BANDITFLEET_PASSWORD_FILE: /private/password
    BANDITFLEET_NO_TLS: "1" # the fleet's network does not leave this computer
  healthcheck: # is it connected to the broker? /proc/net/tcp has the port in hexadecimal
    test: [CMD, grep, -q, ":075B 01", /proc/net/tcp]
    interval: 5s
    start_period: 30s
  depends_on:
    broker: { condition: service_healthy }

services:
  # Runs for a moment, as root and with no network. It makes the run's folder, and puts each
  # service's credentials in a volume that no other service mounts.
  setup:
    image: banditfleet:${COMPOSE_PROJECT_NAME:-latest}
    build: .
    pull_policy: build
    command: [banditfleet, container, setup]
    user: root
    network_mode: none
    volumes:
      - ./runs:/runs:z
      - ./Dockerfile:/project-file:ro,z
      - broker:/private/broker
      - agent:/private/agent
      - machine-good-1:/private/machine-good-1
      - machine-good-2:/private/machine-good-2
      - machine-good-3:/private/machine-good-3
      - machine-flaky:/private/machine-flaky
      - machine-evil:/private/machine-evil

  broker:
    <<: *service
    command: [banditfleet, container, broker]
    environment:
      BANDITFLEET_SECRET_FILE: /private/secret
    volumes: ["broker:/private:ro"]
    networks: [fleet]
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/1883"]
      interval: 2s
      start_period: 60s
    depends_on:
      setup: { condition: service_completed_successfully }

  agent:
    <<: *client
    command: [banditfleet, container, agent]
    volumes: ["agent:/private:ro", "./runs:/runs:z"]
    networks: [fleet]
    depends_on:
      broker: { condition: service_healthy }
      machine-good-1: { condition: service_started }
      machine-good-2: { condition: service_started }
      machine-good-3: { condition: service_started }
      machine-flaky: { condition: service_started }
      machine-evil: { condition: service_started }

  machine-good-1:
    <<: *client
    command: [banditfleet, container, machine, "--id=good-1"]
    volumes: ["machine-good-1:/private:ro"]
    networks: [fleet]

  machine-good-2:
    <<: *client
    command: [banditfleet, container, machine, "--id=good-2"]
    volumes: ["machine-good-2:/private:ro"]
    networks: [fleet]

  machine-good-3:
    <<: *client
    command: [banditfleet, container, machine, "--id=good-3"]
    volumes: ["machine-good-3:/private:ro"]
    networks: [fleet]

  machine-flaky:
    <<: *client
    command: [banditfleet, container, machine, "--id=flaky"]
    volumes: ["machine-flaky:/private:ro"]
    networks: [fleet]

  machine-evil:
    <<: *client
    command: [banditfleet, container, machine, "--id=evil"]
    volumes: ["machine-evil:/private:ro"]
    networks: [fleet]

networks:
  fleet:
    internal: true

volumes:
  broker:
  agent:
  machine-good-1:
  machine-good-2:
  machine-good-3:
  machine-flaky:
  machine-evil:
