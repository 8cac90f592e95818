"""Has Paddle's own server load a table and save it again, in Paddle's environment.

    python in_paddle.py SOURCE TARGET NUM_SHARDS DIM WEIGHT_RULE VECTOR_RULE

The server and its one client meet on the loopback address. For its few seconds,
Paddle's client also listens on a port of its own choosing.
"""

import multiprocessing
import os
import socket
import sys
import time

from paddle.base import core

RULES = {
    "sparse_sgd": 'name: "SparseNaiveSGDRule" naive {}',
    "rowwise_adagrad": 'name: "SparseAdaGradSGDRule" adagrad {}',
    "elementwise_adagrad": 'name: "StdAdaGradSGDRule" adagrad {}',
    "sparse_adam": 'name: "SparseAdamSGDRule" adam {}',
    "rowwise_adam": 'name: "SparseSharedAdamSGDRule" adam {}',
}


def serve(settings: str, hosts: list[str], address: str, port: int) -> None:
    server = core.DistFleetWrapper()
    server.init_server(settings, hosts, 0, 1, [])
    server.run_server(address, port)


def main(source: str, target: str, shards: str, dim: str, *rules: str) -> None:
    table = f"""downpour_table_param {{
        table_id: 0 table_class: "MemorySparseTable" type: PS_SPARSE_TABLE
        shard_num: {shards} compress_in_save: false
        accessor {{
            accessor_class: "CtrCommonAccessor" fea_dim: {int(dim) + 3}
            embedx_dim: {dim} embedx_threshold: 0
            embed_sgd_param {{ {RULES[rules[0]]} }}
            embedx_sgd_param {{ {RULES[rules[1]]} }}
        }}
    }}"""
    service = """service_param {
        server_class: "BrpcPsServer" client_class: "BrpcPsClient"
        service_class: "BrpcPsService"
    }"""
    settings = f"""
        server_param {{ downpour_server_param {{ {service} {table} }} }}
        worker_param {{ downpour_worker_param {{ {table} }} }}"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address, port = free.getsockname()
    hosts = [core.PSHost(address, port, 0).serialize_to_string()]
    server = multiprocessing.Process(
        target=serve, args=(settings, hosts, address, port)
    )
    server.start()
    try:
        while server.is_alive() and socket.socket().connect_ex((address, port)):
            time.sleep(0.1)
        client = core.DistFleetWrapper()
        client.init_worker(settings, hosts, 0)
        client.load_model(source, 0)
        client.save_all_model(target, 0)
    finally:
        server.kill()
    os._exit(0)  # The client would wait for its server.


if __name__ == "__main__":
    main(*sys.argv[1:])
