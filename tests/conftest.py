import gc
import itertools
import os
import pathlib

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAXOPT_PD_DEVICES", 4)))
jax.config.update("jax_numpy_rank_promotion", "raise")

# Most of the suite's time is XLA's, so what it compiles is cached, and is by default
# left unoptimized. CI runs the tests of numbers and of memory as users compile.
CACHE = pathlib.Path(__file__).parent.parent / ".cache/jax"
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
IS_QUICK = not os.environ.get("JAXOPT_PD_OPTIMIZED")
if IS_QUICK and jax.__version_info__ < (0, 11):  # Later versions lack these emitters.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
# By default, a tenth of the time goes into collecting garbage and recording stacks.
gc.set_threshold(200_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

hypothesis.settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
NUMBERS = itertools.count(1)


@pytest.fixture(autouse=True)
def _machine_code(request):
    # Each executable maps memory, and a process may have only some 65,000 maps.
    if next(NUMBERS) % 300 == 0:
        jax.clear_caches()
    runs_long = request.node.get_closest_marker("runs_long")
    jax.config.update("jax_disable_most_optimizations", IS_QUICK and not runs_long)
