import gc
import itertools
import os
import pathlib

import hypothesis
import jax
import pytest
from jax._src import compiler

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAXOPT_PD_DEVICES", 4)))
jax.config.update("jax_numpy_rank_promotion", "raise")

# Most of the suite's time is XLA's, so what it compiles is cached, and is left
# unoptimized unless a test has the mark `optimized`.
CACHE = str(pathlib.Path(__file__).parent.parent / ".cache/jax")
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
# The processes that tests start share even their smallest programs.
os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
IS_QUICK = not os.environ.get("JAXOPT_PD_OPTIMIZED")
jax.config.update("jax_disable_most_optimizations", IS_QUICK)
as_users_compile = compiler.get_compile_options


def compile_options(*arguments, **settings):
    options = as_users_compile(*arguments, **settings)
    # Each core has a worker, so compiling in parts would only add work.
    options.env_option_overrides += [("xla_cpu_parallel_codegen_split_count", 1)]
    is_quick = jax.config.read("jax_disable_most_optimizations")
    if is_quick and jax.__version_info__ < (0, 11):  # Later ones lack these emitters.
        options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
    return options


compiler.get_compile_options = compile_options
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
    optimized = request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", IS_QUICK and not optimized)
