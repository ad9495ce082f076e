"""The scoring service. It never imports torch.

Imports go only down this list. CONTRIBUTING.md follows a request through it.

- `cli`, `server`, `supervisor`: the `serve` command, its port and its worker processes.
- `http/`: connections, routes and error replies.
- `worker`: builds and connects one process's parts.
- `prediction/`: answers a request, whatever its transport.
- `lifecycle/`: loads and unloads versions, and chooses the one that answers a request (`routing`).
- `batching/`: admits a request, and queues and batches it (`batcher`).
- `inference/`: runs a version's graphs.
- `features/`: turns a request and the stored records into the graphs' inputs.
- `stores/`: Redis, or tables in memory.
- `observability/`: metrics and logs.
"""
