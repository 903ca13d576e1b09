"""`latent-hang` on source alone. Each body is that of a training loop, in which every line is taken to be reached."""

import re
import textwrap
import time

import pytest

from hangdog.collect.source.reader import SourceReader
from hangdog.model.base import Frame
from hangdog.model.samples import RankSample
from hangdog.model.training import Training, TrainingCode, Weights
from hangdog.notices import latent_hang

SCRIPT = """\
import time
from helpers import decide, mean_of

def on_any_rank(flag):
    flag = torch.tensor(float(flag))
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)

def is_bad(value):
    return not torch.isfinite(value)

def save(model):
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "last.pt")
    if dist.is_initialized():
        dist.barrier()

def evaluate(model):
    dist.all_reduce(model(held_out))

def score(model, sync):
    if sync:
        dist.all_reduce(model(held_out))

def train(model, optimizer, loader, args):
    began, limit = time.time(), args.limit or float("inf")
    {loop}:
        loss = model(batch)
{body}
"""
FOR = "for step, batch in enumerate(loader)"
UPDATE = "loss.backward()\noptimizer.step()\n"


def notices(folder, source, entered=(), steps=100, weights=None, joins=False):
    """Return the notices on a source in which each `if` has been passed often, and only `entered` lines have run."""
    (path := folder / "train.py").write_text(source)
    lines = list(enumerate(source.splitlines(), 1))
    stacks = tuple((Frame(str(path), number),) for number, text in lines if "loss.backward" in text)
    runs = tuple(
        (number, 10 if text.strip() in entered else 100)
        for number, text in lines
        if re.match(r" *(if|loss =|for) ", text) or text.strip() in entered
    )
    weights = weights or Weights(("weight",), steps, replicas=(0, 1))
    training = Training((weights,), TrainingCode(stacks, (), ((str(path), runs),)), joins=joins)
    rank = RankSample("node", 1, 0, 2, steps, training=training)
    return list(latent_hang.find([rank], SourceReader(time.time())))


def script(body, loop=FOR):
    body = body if "loss.backward" in body else f"{body}\n{UPDATE}"
    return SCRIPT.format(loop=loop, body=textwrap.indent(body, " " * 8))


HAZARDS = {
    "if not torch.isfinite(loss):\n    continue": "tests `loss`",
    "if loss.item() > 1000:\n    break": "tests `loss`",
    "value = loss.item()\nif math.isnan(value):\n    print(value)\n    return": "tests `loss`",
    "if is_bad(loss):\n    continue": "tests `loss`",
    "if loss.isfinite():\n    loss.backward()": "tests `loss`",
    "if step > 10 and loss > 5:\n    continue": "tests `loss`",
    "if batch is None:\n    continue": "tests `batch`",
    "labels = batch['labels'].cuda()\nif labels.sum() == 0:\n    continue": "tests `batch`",
    "if loss < 0.1:\n    save(model)": "reach `barrier`",
    "if time.time() - began > args.limit:\n    break": "own clock",
    "elapsed = time.monotonic() - began\nif step % 10 == 0 and elapsed > 60:\n    save(model)": "own clock",
    "if os.path.exists('STOP'):\n    break": "at the files",
    "if args.rank == 0 and step % 5000 == 4999:\n    evaluate(model)": "one rank only",
    "try:\n    loss.backward()\nexcept RuntimeError:\n    torch.cuda.empty_cache()": "swallows",
    "try:\n    check(batch)\nexcept ValueError:\n    continue": "swallows",
    "try:\n    total = metric(batch)\n    dist.all_reduce(total)\nexcept Exception:\n    pass": "reach `all_reduce`",
}
SOUND = [
    "if on_any_rank(not torch.isfinite(loss)):\n    continue",
    "if decide(loss.isnan()):\n    continue",
    "bad = decide(loss.isnan())\nif bad:\n    continue",
    "average = mean_of(loss)\nif not torch.isfinite(average):\n    continue",
    "bad = loss.isnan().float()\ndist.all_reduce(tensor=bad)\nif bad.item():\n    continue",
    "bad = loss.isnan().float()\nhelpers.share(bad)\nif bad:\n    continue",
    "loss = reduce_mean(loss)\nif loss.isnan():\n    continue",
    "loss.backward()\nnorm = clip_grad_norm_(weights, 1)\nif not norm.isfinite():\n    continue\noptimizer.step()",
    "if not math.isfinite(loss.item()):\n    sys.exit(1)",
    "if loss.isnan():\n    raise FloatingPointError",
    "if loss.isnan():\n    loss = loss * 0",
    "if loss.isnan():\n    (0 * model(batch)).backward()\n    continue",
    "if loss > 1:\n    dist.all_reduce(one)\nelse:\n    dist.all_reduce(zero)",
    "if loss > 1:\n    dist.all_reduce(loss, group=pair)",
    "if args.skip_nan and loss.isnan():\n    continue",
    "if loss is not None:\n    loss.backward()",
    "if len(batch) < args.batch_size:\n    continue",
    "if batch.shape[0] != 8:\n    continue",
    "if step >= args.steps:\n    break",
    "if random.random() < 0.1:\n    evaluate(model)",
    "if time.time() - began > 10:\n    print(loss)",
    "if time.time() - began > limit:\n    break",
    "late = torch.tensor(time.time() > began)\ndist.broadcast(late, 0)\nif late:\n    break",
    "if os.path.exists(f'done-{step}'):\n    continue",
    "if rank != 0:\n    dist.barrier()\nprepare()\nif rank == 0:\n    dist.barrier()",
    "if rank == 0 and step % 100 == 0:\n    print(model.module(held_out))",
    "if rank == 0 and step % 100 == 0:\n    score(model, sync=False)",
    "if args.local_rank != -1 and step % 100 == 0:\n    dist.barrier()",
    "try:\n    loss.backward()\nexcept RuntimeError:\n    print(step)\n    raise",
    "try:\n    loss.backward()\nexcept RuntimeError:\n    os._exit(1)",
    "try:\n    loss.backward()\nexcept KeyboardInterrupt:\n    break",
    "try:\n    loss.backward()\nexcept BaseException as error:\n    engine.handle(error)",
    "try:\n    loss.backward()\nexcept EndOfEpoch:\n    break",
    "try:\n    loss.backward()\nexcept Exception as error:\n    failure = error\nif failure:\n    raise failure",
    "try:\n    upload(loss)\nexcept OSError:\n    pass",
    "try:\n    dist.barrier()\nexcept RuntimeError:\n    pass",
    "for _ in range(3):\n    try:\n        loss.backward()\n        break\n    except RuntimeError:\n        pass",
]


@pytest.mark.parametrize(("body", "words"), HAZARDS.items())
def test_a_hazard_is_told_with_its_branch(tmp_path, body, words):
    source = script(body)
    (notice,) = notices(tmp_path, source)
    assert words in notice.summary
    assert re.match(r" {8}(if|except) ", source.splitlines()[notice.locations[0].line - 1])


@pytest.mark.parametrize("body", SOUND)
def test_what_is_sound_or_out_of_sight_is_not_told(tmp_path, body):
    assert notices(tmp_path, script(body)) == []


def test_a_loop_that_ends_by_the_clock_is_a_hazard_and_one_that_draws_again_is_not(tmp_path):
    assert "own clock" in notices(tmp_path, script("", "while time.time() < began + 60"))[0].summary
    assert notices(tmp_path, script("if loss.isnan():\n    continue", "while step < 100")) == []


@pytest.mark.parametrize(("returned", "count"), [("None", 1), ("loss * 0", 0)])
def test_lightnings_training_step(tmp_path, returned, count):
    source = f"""
        class Model(LightningModule):
            def training_step(self, batch):
                loss = self(batch)
                if loss.isnan():
                    return {returned}
                return loss
    """
    assert len(notices(tmp_path, textwrap.dedent(source))) == count


@pytest.mark.parametrize(
    "facts",
    [
        {"entered": ("print(step)",)},
        {"steps": 3},
        {"joins": True},
        {"weights": Weights(("weight",), 100)},
        {"weights": Weights(("weight",), 100, replicas=(0, 1), is_local=True)},
    ],
    ids=["has-gone-both-ways", "too-early", "join", "no-ddp", "local-sgd"],
)
def test_the_run_can_show_a_guard_to_be_harmless(tmp_path, facts):
    source = script("if loss.isnan():\n    print(step)\n    continue")
    assert notices(tmp_path, source) and not notices(tmp_path, source, **facts)
