"""torch.distributed's Python side, which is the same for every backend."""

from .base import Code, Library

C10D = Code("torch/distributed/distributed_c10d.py")
DISTRIBUTED = Code("torch/distributed/")
JOINING = Code(C10D.path, "init_process_group", "new_group", "_new_group_with_tag")
RENDEZVOUS = Code("torch/distributed/rendezvous.py")

LIBRARY = Library(name="torch.distributed", checked="2.4 and 2.13", packages=("torch/distributed",))
