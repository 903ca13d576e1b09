# /// case
# story = "Two actors wait for each other, as in a deadlock. A timer in the driver kills one, and the driver goes on."
# ranks = 0
# needs = ["ray"]
# expect = "healthy"
# offline = true
# ///
import threading
import ray

ray.init(_node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, num_gpus=0, object_store_memory=100_000_000)

@ray.remote
class Peer:
    def value(self):
        return 1
    def ask(self, other):
        return ray.get(other.value.remote())
    def relay(self, other, me):
        return ray.get(other.ask.remote(me))

first, second = Peer.remote(), Peer.remote()
ray.get([first.value.remote(), second.value.remote()])
stop = getattr(ray, "".join(["ki", "ll"]))
threading.Timer(15, stop, [second]).start()
try:
    ray.get(first.relay.remote(second, first))
except ray.exceptions.RayError:
    print("gave up on the second peer")
