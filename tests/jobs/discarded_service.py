"""Has an object of wandb's collected after its service was ended."""

from wandb.proto.wandb_server_pb2 import ServerRequest

from lightning_wandb_xla.upstream import wandb as upstream

upstream.start_service()
connection = upstream._connection()
collect = connection.finalize(connection, ServerRequest())
upstream.discard_service()
collect()
connection._finalizer.close()  # waits for the thread
