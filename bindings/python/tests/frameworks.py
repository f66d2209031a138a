"""Trains one model with the framework that the argument names, on two ranks, as docs/guide/pytorch.md says.

Each rank writes "right" to $VERDICTS if tutti has carried its calls, and it has the weights of one process on all data.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS, RATE = 3, 0.1
DATA = torch.linspace(-1, 1, 8 * 4).view(8, 4).sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=RATE)


def loader():
    return torch.utils.data.DataLoader(DATA, batch_size=len(DATA) // 2)


def train(model, optimizer, batches, backward=torch.Tensor.backward):
    for _ in range(STEPS):
        for batch in batches:
            optimizer.zero_grad()
            backward(model(batch)["loss"])
            optimizer.step()


def check(model):
    train(alone := Model(), sgd(alone), [DATA])
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))
    assert dist.get_world_size() == 2 and dist.group.WORLD._get_backend(torch.device("cpu")).name() == "tutti"
    with open(os.environ["VERDICTS"], "a") as verdicts:
        verdicts.write("right\n")


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    train(*accelerator.prepare(model, sgd(model), loader()), accelerator.backward)
    check(model)


def trainer():
    from transformers import Trainer, TrainingArguments

    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(
        use_cpu=True, ddp_backend="gloo", torch_compile=True, max_steps=STEPS, per_device_train_batch_size=4, **plain
    )
    Trainer(model := Model(), arguments, train_dataset=[{"x": x} for x in DATA]).train()
    check(model)


def lightning():
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return sgd(self)

    strategy = DDPStrategy(process_group_backend="tutti")
    Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=STEPS).fit(module := Module(), loader())
    check(module)


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling, for inference alone
    deepspeed.init_distributed("tutti")
    for stage in (1, 2, 3):
        config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
        zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        if stage == 3:
            zero["stage3_param_persistence_threshold"] = 0
        model = Model()
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=sgd(model), config=config | {"zero_optimization": zero}
        )
        train(engine, engine, [DATA[dist.get_rank() :: 2]], engine.backward)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            check(model)


def ray():
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model

    def loop():
        train(prepare_model(model := Model()), sgd(model), prepare_data_loader(loader()))
        check(model)

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    place = RunConfig(storage_path=os.getcwd())
    TorchTrainer(
        loop, torch_config=TorchConfig(backend="tutti"), scaling_config=ScalingConfig(num_workers=2), run_config=place
    ).fit()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
