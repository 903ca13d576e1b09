# /// case
# story = "Rank 0 alone runs the model to print a sample. Under ZeRO-3 that gathers weights from a rank that is already in the barrier."
# ranks = 2
# launcher = "deepspeed"
# needs = ["deepspeed"]
# expect = "hang"
# causes = ["collective-mismatch"]
# blame_ranks = [0]
# provable = true
# ///
import time
import deepspeed
import torch
import torch.distributed as dist

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

for step in range(1, 100):
    loss = torch.nn.functional.cross_entropy(engine(torch.randn(8, 32)), torch.randint(4, (8,)))
    engine.backward(loss)
    engine.step()
    time.sleep(0.05)
    if step % 30 == 0:
        if dist.get_rank() == 0:
            open("onset", "w").close()
            with torch.no_grad():
                print(engine(torch.randn(1, 32)).argmax())  # blame
        dist.barrier()
