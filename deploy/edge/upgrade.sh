#!/usr/bin/env bash
# Upgrades a device's software beside the old, and goes back to the old if the new does not keep running.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
pins=$here/constraints.txt # the versions that the tests run on
fail() { echo "Error: $*" >&2 && exit 1; }

if [ $# != 1 ]; then
    echo "Usage: sudo $0 WHEEL" >&2
    exit 2
fi
state=/var/lib/sottovoce
unit=/etc/systemd/system/sottovoce-edge.service
[ "$(id -u)" = 0 ] || fail "run this with sudo."
[ -f "$1" ] || fail "$1: no such file. Build it with \`pip wheel --no-deps ./deploy/edge\`."
[ -f "$pins" ] || fail "$pins: no such file. Copy constraints.txt from the checkout that built the wheel."
[ -e $unit ] || fail "Sottovoce is not installed. Use install.sh."
exec 9</opt
flock --nonblock 9 || fail "another upgrade is running."

umask 022
mkdir -p /opt/sottovoce.d
if [ ! -L /opt/sottovoce ]; then # it was installed by hand
    mv -T /opt/sottovoce /opt/sottovoce.d/by-hand
    ln -s /opt/sottovoce.d/by-hand /opt/sottovoce
fi
old=$(readlink /opt/sottovoce)
find /opt/sottovoce.d -mindepth 1 -maxdepth 1 ! -path "$old" -exec rm -rf {} +
new=$(mktemp -d /opt/sottovoce.d/XXXXXX)
chmod 755 "$new"
kept=$(mktemp -d /run/sottovoce-upgrade.XXXXXX) # in memory, so no copy outlasts a power cut or `forget`
stage=installing

use() { ln -sfnT "$1" /opt/sottovoce.next && mv -T /opt/sottovoce.next /opt/sottovoce; }
start() { sync && systemctl daemon-reload && systemctl restart sottovoce-edge 9<&-; }
as_device() { setpriv --reuid sottovoce --regid sottovoce --init-groups "$@"; }
records() {
    (cd $state && find . -type f \( -name '*.json' -o -name '*.jsonl' -o -name onboarding.safetensors \) \
        ! -name consent.json ! -name pause.json)
}
encrypted_days() { (cd $state && grep -ls '^{"encryption":' ./history/*.jsonl) || true; }

finish() {
    set +e
    if [ $stage = trying ]; then
        systemctl stop sottovoce-edge
        use "$old"
        cp "$kept/unit" $unit
        # The new software may have stored formats that the old one refuses. A pause or a consent stands.
        records | grep -vxFf "$kept/names" | (cd $state && as_device xargs -r -d '\n' rm -f)
        as_device tar -xzC $state <"$kept/records"
    fi
    case $stage in stopped | trying) start ;; esac
    rm -rf "$kept"
    [ $stage = over ] && return
    rm -rf "$new"
    fail "the upgrade failed, and the old software is in place. See above, or \`journalctl -u sottovoce-edge\`."
}
trap finish EXIT

# Prints the condition and the model, if the loop is running.
seen() {
    as_device /opt/sottovoce/bin/sottovoce edge status --state $state --json | python3 -c \
        'import json, sys; seen = json.load(sys.stdin); print(seen["condition"], seen["model"]); exit(not seen["running"])' 2>/dev/null
}

python3 -m venv "$new"
"$new/bin/pip" install --quiet --no-cache-dir --only-binary=:all: --constraint "$pins" "$1"
read -r _ model < <(seen) || model=None
[ "$model" = None ] || as_device "$new/bin/sottovoce" edge bench --state $state --ticks 1

stage=stopped
systemctl stop sottovoce-edge
cp $unit "$kept/unit"
records >"$kept/names"
# Days that are encrypted already are not written again, but for the last, and would not fit in memory.
encrypted_days | sort | sed '$d' >"$kept/unchanging"
grep -vxFf "$kept/unchanging" "$kept/names" | as_device tar -czC $state -T - >"$kept/records"

stage=trying
use "$new"
install -m 644 "$here/sottovoce-edge.service" $unit
start
for _ in $(seq 150); do # it may first have to encrypt the history
    [ $state/status.json -nt "$kept/records" ] && break
    sleep 2
done
[ $state/status.json -nt "$kept/records" ]
began=$(systemctl show --value -p MainPID sottovoce-edge)
sleep 15 # three ticks
now=$(seen)
[ "$(systemctl show --value -p MainPID sottovoce-edge)" = "$began" ]
[ "${now% *}" != fault ]
[ "$model" = None ] || [ "${now#* }" != None ]

install -m 755 "$here/sottovoce-edge" /usr/local/bin/
stage=over
fstrim "$(findmnt -no TARGET -T $state)" 2>/dev/null || true # so that the card drops what has been deleted
echo "Upgraded. The loop is running, and its condition is ${now% *}."
