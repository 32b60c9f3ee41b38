from tests.backbones.conftest import one_thread_and_a_fixed_seed  # noqa: F401
