"""The baseline that users had: TensorFlow's own debug server, with pills from NumPy.

It keeps the pills in memory, and prints its address, on loopback.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from tensorflow.python.debug.lib import debug_data, debug_service_pb2_grpc, grpc_debug_server

PILLS: list[tuple[Any, ...]] = []


def pill(values: Any) -> tuple[Any, ...]:
    finite = values[np.isfinite(values)]
    kinds = (np.isnan(values), np.isneginf(values), finite < 0, finite == 0, np.isposinf(values))
    moments = (finite.min(), finite.max(), finite.mean(), finite.var()) if finite.size else ()
    return (values.size, *map(np.count_nonzero, kinds), *moments)


class Handler:
    """What TensorFlow's servicer calls, once for each stream."""

    def on_core_metadata_event(self, event: Any) -> None:
        pass

    def on_graph_def(self, graph_def: Any, device_name: str, wall_time: float) -> None:
        pass

    def on_value_event(self, event: Any) -> None:
        values = debug_data.load_tensor_from_event(event)
        if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
            PILLS.append(pill(values))


def main() -> None:
    # The servicer's own run_server() would listen on every address.
    server = grpc.server(ThreadPoolExecutor(max_workers=10))
    servicer = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"grpc://127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
