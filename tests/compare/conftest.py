from tests.support.torch_state import one_thread_and_a_fixed_seed  # noqa: F401
