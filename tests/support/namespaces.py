"""Seven sites, each in a network namespace whose only link is to the coordinator's, which has no other.

It must itself run in a new namespace: unshare --net --map-root-user python -m tests.support.namespaces DIR
"""

import json
import subprocess
import sys
from pathlib import Path

from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.net.supervision import stop
from tests.support.deployment import NOISELESS, PEOPLE_AT_A_SITE, Rig, largest_gap

GATEWAY = "192.0.2.1"
SITES = [f"site-{number}" for number in range(1, 8)]


def ip(words, under=()):
    subprocess.run([*under, "ip", *words.split()], check=True)


def namespace_of(process):
    return str(Path(f"/proc/{process}/ns/net").readlink())


def linked_namespace(rig, number, holders):
    """Return the command that enters a new namespace, which can reach the gateway's address alone."""
    holders.append(holder := subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
    rig.until(lambda: namespace_of(holder.pid) != namespace_of("self"), "a namespace")
    under, own = ["nsenter", f"--target={holder.pid}", "--net"], f"192.0.2.{10 + number}"
    ip(f"link add to{number} type veth peer name out netns {holder.pid}")
    for words in ("link set lo up", f"address add {own} peer {GATEWAY} dev out", "link set out up"):
        ip(words, under)
    ip(f"address add {GATEWAY} peer {own} dev to{number}")
    ip(f"link set to{number} up")
    return under


def main(root):
    if any(json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))):
        sys.exit("This is not a new network namespace.")
    ip("link set lo up")
    ip(f"address add {GATEWAY} dev lo")
    holders = []
    with Rig(root, GATEWAY) as rig:
        rig.partition(write_small_cohort(root / "corpus", PEOPLE_AT_A_SITE * len(SITES)), SITES)
        rig.start_coordinator()
        for number, site in enumerate(SITES):
            rig.add_test_site(site)
            rig.start_test_site(site, linked_namespace(rig, number, holders))
        study = rig.write_study("seven", 10, {}, **NOISELESS)
        hash_ = rig.begin(study, "--quorum", len(SITES), "--wait", 900)
        rig.ended(hash_, 1800)
        callers = {e["facts"]["caller"] for e in rig.folder.events.read() if e["kind"] == "connected"}
        found = {
            "used": rig.finished(hash_),
            "charged": rig.charged(hash_),
            "namespaces": len({namespace_of(service.pid) for service in rig.services.values()}),
            "callers": len(callers),
            "largest_gap": largest_gap(rig.deployed(hash_), rig.simulated(study)),
        }
    stop(holders)
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
