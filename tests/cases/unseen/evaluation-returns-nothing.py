# /// case
# story = "On one rank the evaluation returns early, with nothing, and the scheduler raises far from there."
# ranks = 2
# causes = ["rank-exception"]
# blame_ranks = [1]
# ///
import torch
import torch.distributed as dist


def evaluate(inputs):
    error = inputs.abs().mean()
    if error < 1:  # blame
        return None
    dist.all_reduce(error)
    return error.item()


def main(inputs):
    model = torch.nn.Linear(4, 1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(model.parameters(), lr=0.01))
    open("onset", "w").close()
    error = evaluate(inputs)
    plateau.step(error)


dist.init_process_group("gloo")
main(torch.full((4,), 2.0 - 2 * dist.get_rank()))
