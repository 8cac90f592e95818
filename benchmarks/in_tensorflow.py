"""TensorFlow's fused sparse FTRL kernel, in one graph with the lookup and the merge."""

from typing import Any

import tensorflow as tf

from benchmarks import workloads as w
from benchmarks.race import Runner


def ftrl(**sizes: Any) -> Runner:
    weights, ids, targets = w.table(**sizes)
    table = tf.Variable(weights)
    squared, linear = (tf.Variable(tf.fill(weights.shape, x)) for x in (0.1, 0.0))
    batches, targets = list(map(tf.constant, ids)), tf.constant(targets)

    @tf.function
    def train(ids: Any) -> None:
        distinct, owner = tf.unique(ids)
        error = tf.gather(table, ids) - targets
        tf.raw_ops.ResourceSparseApplyFtrl(
            var=table.handle,
            accum=squared.handle,
            linear=linear.handle,
            grad=tf.math.unsorted_segment_sum(error, owner, tf.size(distinct)),
            indices=distinct,
            lr=w.RATE,
            l1=w.L1,
            l2=w.L2,
            lr_power=-0.5,
        )

    graph = train.get_concrete_function(batches[0])
    return Runner(lambda i: graph(batches[i]), lambda: [table.numpy()])
