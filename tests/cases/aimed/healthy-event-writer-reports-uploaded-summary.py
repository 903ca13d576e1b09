# /// case
# story = "TensorBoard's writer thread writes to a remote file system plug-in, which takes 8 s over one record and then acknowledges it on a queue that the trainer is reading."
# ranks = 0
# needs = ["tensorboard"]
# expect = "healthy"
# ///
import queue
import time
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.io import gfile
from tensorboard.summary.writer.event_file_writer import EventFileWriter

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


receipts = queue.Queue()


class Bucket(gfile.LocalFileSystem):
    def exists(self, path):
        return True

    def makedirs(self, path):
        pass

    def write(self, path, content, binary_mode=False):
        self.append(path, content, binary_mode)

    def append(self, path, content, binary_mode=False):
        if b"epoch-end" in content:
            time.sleep(8)
            receipts.put(len(content))


gfile.register_filesystem("bucket", Bucket())
writer = EventFileWriter("bucket://run")
train(30)
writer.add_event(Event(file_version="epoch-end"))
print("stored", receipts.get())
train(5)
writer.close()
print("done")
