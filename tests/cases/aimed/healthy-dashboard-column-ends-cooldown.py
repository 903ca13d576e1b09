# /// case
# story = "A rich progress column shows a cool-down and ends it when it reaches zero. The trainer waits 8 s on the event stored in the task's fields."
# ranks = 0
# needs = ["rich"]
# expect = "healthy"
# ///
import threading
import time
from rich.console import Console
from rich.progress import Progress, ProgressColumn
from rich.text import Text

weight = 0.0


def train(steps):
    global weight
    for step in range(steps):
        error = weight - 3.0
        weight -= 0.05 * error
        print(f"step {step} loss {error * error:.4f}", flush=True)
        time.sleep(0.02)


class Cooldown(ProgressColumn):
    def render(self, task):
        left = task.fields["until"] - time.monotonic()
        if left <= 0:
            task.fields["over"].set()
        return Text(f"{max(left, 0):.0f} s")


train(30)
over = threading.Event()
with open("dashboard.txt", "w") as screen:
    console = Console(file=screen, force_terminal=True, force_interactive=True)
    with Progress(Cooldown(), console=console, refresh_per_second=1) as progress:
        progress.add_task("cooling", until=time.monotonic() + 7.5, over=over)
        over.wait()
train(5)
print("done")
