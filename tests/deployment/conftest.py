import pytest

from tests.deployment.proxy import Proxy
from tests.deployment.rig import Rig


@pytest.fixture(scope="module")
def federation(tmp_path_factory, small_manifest):
    """A running coordinator and three sites of four synthetic people. West is behind a proxy."""
    with Rig(tmp_path_factory.mktemp("federation")) as rig:
        rig.partition(small_manifest, ["north", "south", "west"])
        rig.run("hub", "init", "--host", rig.host, "--port", 0, "--hub", rig.root / "hub")
        rig.start_coordinator("--publish-to", rig.root / "hub")
        rig.proxy = Proxy(rig.folder)
        for site in rig.sites:
            rig.add_test_site(site, *(["--proxy", rig.proxy.url] if site == "west" else []))
            rig.start_test_site(site)
        yield rig
        rig.proxy.close()


@pytest.fixture
def idle(tmp_path):
    """A coordinator that is not running."""
    with Rig(tmp_path) as rig:
        yield rig
