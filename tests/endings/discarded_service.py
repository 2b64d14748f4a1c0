"""Has an object of wandb's collected after its service was ended."""

from wandb.proto.wandb_server_pb2 import ServerRequest

from lightning_wandb_xla.upstream import wandb_service

wandb_service.start()
connection = wandb_service.connection()
collect = connection.finalize(connection, ServerRequest())
wandb_service.discard()
collect()
connection._finalizer.close()  # waits for the thread
