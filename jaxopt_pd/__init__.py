"""Paddle's parameter-server optimizers for JAX, at the cost of the batch."""

from jaxopt_pd import paddle, privacy
from jaxopt_pd._autodiff.grad import grad, value_and_grad
from jaxopt_pd._ctr.lifecycle import shrink
from jaxopt_pd._ctr.optimizer import ctr_optimizer
from jaxopt_pd._ctr.stats import feature_stats, with_feature_stats
from jaxopt_pd._ctr.table import FeatureTable, Impressions
from jaxopt_pd._ids.hashing import hash_ids
from jaxopt_pd._ids.packing import pack_ids, unpack_ids
from jaxopt_pd._ids.vocabulary import Vocabulary
from jaxopt_pd._optim.averaging import average_weights, averaged
from jaxopt_pd._optim.freezing import freeze_rows
from jaxopt_pd._optim.partition import partition
from jaxopt_pd._optim.resetting import grow_state, reset_rows
from jaxopt_pd._optim.rounding import round_stochastically
from jaxopt_pd._optim.transform import sparse
from jaxopt_pd._renorm.function import renorm
from jaxopt_pd._renorm.rows import renorm_rows
from jaxopt_pd._rows.collectives import pmean
from jaxopt_pd._rows.lookup import lookup
from jaxopt_pd._rows.norm import global_norm
from jaxopt_pd._rows.sparse_rows import SparseRows
from jaxopt_pd._rules.adagrad import (
    elementwise_adagrad,
    rowwise_adagrad,
    rowwise_adagrad_v2,
)
from jaxopt_pd._rules.adam import rowwise_adam, sparse_adam
from jaxopt_pd._rules.adamw import adam, adamw
from jaxopt_pd._rules.custom import row_rule
from jaxopt_pd._rules.ftrl import ftrl
from jaxopt_pd._rules.initial import uniform_rows
from jaxopt_pd._rules.sgd import sparse_sgd
from jaxopt_pd._store.store import RowStore
from jaxopt_pd._training.keyed import Keyed
from jaxopt_pd._training.state import TrainState
from jaxopt_pd.privacy._dpsgd import dpsgd, privatize
from jaxopt_pd.privacy._lazy import lazy_dpsgd
from jaxopt_pd.privacy._per_example import per_example_grad
from jaxopt_pd.privacy._per_user import per_user_grad

__all__ = [
    "FeatureTable",
    "Impressions",
    "Keyed",
    "RowStore",
    "SparseRows",
    "TrainState",
    "Vocabulary",
    "adam",
    "adamw",
    "average_weights",
    "averaged",
    "ctr_optimizer",
    "dpsgd",
    "elementwise_adagrad",
    "feature_stats",
    "freeze_rows",
    "ftrl",
    "global_norm",
    "grad",
    "grow_state",
    "hash_ids",
    "lazy_dpsgd",
    "lookup",
    "pack_ids",
    "paddle",
    "partition",
    "per_example_grad",
    "per_user_grad",
    "pmean",
    "privacy",
    "privatize",
    "renorm",
    "renorm_rows",
    "reset_rows",
    "round_stochastically",
    "row_rule",
    "rowwise_adagrad",
    "rowwise_adagrad_v2",
    "rowwise_adam",
    "shrink",
    "sparse",
    "sparse_adam",
    "sparse_sgd",
    "uniform_rows",
    "unpack_ids",
    "value_and_grad",
    "with_feature_stats",
]
