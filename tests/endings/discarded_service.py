"""Has an object of wandb's collected after its service was ended."""

from wandb.proto.wandb_server_pb2 import ServerRequest

from lightning_wandb_xla.client import service

service.start()
connection = service.connection()
collect = connection.finalize(connection, ServerRequest())
service.discard()
collect()
connection._finalizer.close()  # waits for the thread
