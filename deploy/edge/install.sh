#!/usr/bin/env bash
# Takes a fresh 64-bit Raspberry Pi OS or Debian to an enrolled, running device. If it fails, run it again.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
pins=$here/constraints.txt # the versions that the tests run on
fail() { echo "Error: $*" >&2 && exit 1; }

i2s=
if [ "${1:-}" = --i2s ]; then i2s=1 && shift; fi
if [ $# -lt 2 ]; then
    echo "Usage: sudo $0 [--i2s] WHEEL INVITATION [--consent] [--consent-trends]" >&2
    exit 2
fi
wheel=$1
shift
[ "$(id -u)" = 0 ] || fail "run this with sudo."
[ -f "$wheel" ] || fail "$wheel: no such file. Build it with \`pip wheel --no-deps ./deploy/edge\`."
[ -f "$pins" ] || fail "$pins: no such file. Copy constraints.txt from the checkout that built the wheel."
# A 32-bit Raspberry Pi OS may run a 64-bit kernel, so uname would not tell.
[ "$(getconf LONG_BIT)" = 64 ] || fail "this system is 32-bit. Write 64-bit Raspberry Pi OS Lite to the card."
[ ! -e /etc/systemd/system/sottovoce-edge.service ] || fail "Sottovoce is installed. Use upgrade.sh."
boot=/boot/firmware/config.txt
[ -z "$i2s" ] || [ -f $boot ] || fail "$boot: no such file. --i2s is for Raspberry Pi OS."

umask 022
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends python3-venv libportaudio2
software=/opt/sottovoce.d/first
[ -x $software/bin/pip ] || python3 -m venv $software
$software/bin/pip install --quiet --no-cache-dir --only-binary=:all: --constraint "$pins" "$wheel"
ln -sfnT $software /opt/sottovoce
id sottovoce >/dev/null 2>&1 || useradd --system --user-group --groups audio --home-dir /var/lib/sottovoce sottovoce
install -d -o sottovoce -g sottovoce -m 700 /var/lib/sottovoce
install -m 755 "$here/sottovoce-edge" /usr/local/bin/

if [ -n "$i2s" ]; then
    overlay=dtoverlay=googlevoicehat-soundcard
    grep -qx $overlay $boot || printf '\n[all]\n%s\n' $overlay >>$boot
    echo SOTTOVOCE_MICROPHONE=googlevoicehat >/etc/default/sottovoce-edge
fi

if [ ! -e /var/lib/sottovoce/link/enrolment.json ]; then
    invitation=$1
    shift
    if [ -f "$invitation" ]; then invitation=$(cat "$invitation"); fi # the service's user may not reach it
    /usr/local/bin/sottovoce-edge enroll "$invitation" "$@"
fi
install -m 644 "$here/sottovoce-edge.service" /etc/systemd/system/
systemctl daemon-reload
systemctl enable sottovoce-edge
systemctl restart sottovoce-edge
echo "The device is enrolled and running.${i2s:+ Reboot, so that it finds the I2S microphone.}"
echo "Next, with the wearer: sudo sottovoce-edge onboard"
