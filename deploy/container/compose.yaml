# A trial on one machine: a coordinator and three sites of synthetic voices. docs/containers.md says how to use it.
name: sottovoce

x-party: &party
  image: localhost/sottovoce
  pull_policy: never
  entrypoint: [sh, -ec]
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # a site finishes a round that it has paid for
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges"]
  ulimits: {core: 0}

# Each step is skipped, or changes nothing, when a site starts again.
x-site: &site
  <<: *party
  depends_on: [coordinator]
  command:
    - |
      [ -d corpus ] || sottovoce synth corpus --people 30 --seed "$$SEED"
      [ -d site ] || sottovoce site init --cohort "$$NAME" --size 25 --test-data
      until [ -f site/connection.json ] || sottovoce site join "/data/$$NAME.invitation"; do sleep 3; done
      sottovoce site key >"/data/$$NAME.new" && mv "/data/$$NAME.new" "/data/$$NAME.key"
      for peer in $$PEERS; do
        until [ -f "/data/$$peer.key" ]; do sleep 1; done
        sottovoce site pin "/data/$$peer.key"
      done
      exec sottovoce site start --corpus corpus

services:
  coordinator:
    <<: *party
    build: {context: ../.., dockerfile: deploy/container/Containerfile}
    volumes: ["coordinator:/var/lib/sottovoce", "exchange:/data"]
    command:
      - |
        [ -d coordinator ] || sottovoce server init --host coordinator
        for site in north south west; do
          [ -s "/data/$$site.invitation" ] || sottovoce server invite "$$site" >"/data/$$site.invitation"
        done
        exec sottovoce server start

  north:
    <<: *site
    environment: {NAME: north, PEERS: south west, SEED: "0"}
    volumes: ["north:/var/lib/sottovoce", "exchange:/data"]
  south:
    <<: *site
    environment: {NAME: south, PEERS: north west, SEED: "1"}
    volumes: ["south:/var/lib/sottovoce", "exchange:/data"]
  west:
    <<: *site
    environment: {NAME: west, PEERS: north south, SEED: "2"}
    volumes: ["west:/var/lib/sottovoce", "exchange:/data"]

volumes:
  coordinator:
  north:
  south:
  west:
  # It stands in for the operators' mail. Real sites never take each other's keys from where the coordinator can write.
  exchange:
