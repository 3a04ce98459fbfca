"""Megatron-Core's DDP, optimizers and schedules, around a model of its parallel layers."""

import copy

import torch
import torch.distributed as dist
from no_cuda import pretend_that_the_cpu_is_a_gpu
from scenarios import LATE, STEPS, Root, batch, begin, expect, plant, tell

pretend_that_the_cpu_is_a_gpu()

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer.module import Float16Module, MegatronModule  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

MICROBATCHES = 2
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Block(MegatronModule):
    def __init__(self, config):
        super().__init__(config)
        common = {"config": config, "init_method": torch.nn.init.xavier_normal_, "bias": False}
        self.up = tensor_parallel.ColumnParallelLinear(10, 14, **common)
        self.root = Root()
        self.down = tensor_parallel.RowParallelLinear(
            14, 10, input_is_parallel=True, skip_bias_add=False, **common
        )

    def forward(self, x):
        return x + 0.1 * self.down(self.root(self.up(x)[0]))[0]


class Net(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = False
    share_embeddings_and_output_weights = False

    def __init__(self, config):
        super().__init__(config)
        self.blocks = torch.nn.Sequential(Block(config), Block(config))
        self.received = None

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, x):
        return self.blocks(x if self.received is None else self.received)


def start(run, precision, distributed=False, tensor=1, pipeline=1, fused=False):
    begin(run)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline)
    dtype = DTYPES[precision]
    flags = {"fp16": precision == "float16", "bf16": precision == "bfloat16", "params_dtype": dtype}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=10,
        num_attention_heads=2,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,  # As Megatron-LM has it.
        gradient_accumulation_fusion=fused,
        finalize_model_grads_func=finalize_model_grads,
        **flags,
    )
    net = Net(config)
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=distributed
    )
    model = DistributedDataParallel(
        config, ddp, net if precision == "float32" else Float16Module(config, net)
    )
    settings = OptimizerConfig(
        lr=3e-3,
        use_distributed_optimizer=distributed,
        initial_loss_scale=2.0**22,
        hysteresis=1,
        **flags,
    )
    optimizer = get_megatron_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    return net, model, optimizer


def forward_step(batches, model):
    x = next(batches)

    def loss_of(output):
        loss = (output.float() - x.flip(-1)).square().mean()
        return loss, {"loss": loss.item() / MICROBATCHES}

    return model(x), loss_of


def train(model, optimizer, steps, bad_step=None):
    """Returns the last losses, and how many steps were skipped."""
    is_shared, skipped = parallel_state.get_data_parallel_world_size() == 1, 0
    for step in steps:
        plant(step, bad_step)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        seeds = range(MICROBATCHES * step, MICROBATCHES * (step + 1))
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=(batch(seed, is_shared)[:, None] for seed in seeds),
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=4,
            micro_batch_size=1,
        )
        skipped += not optimizer.step()[0]
    return [each["loss"] for each in results], skipped


def save(optimizer):
    """Returns what loads it. A distributed optimizer loads its moments last, and by itself. Its own
    method for that needs Apex's Adam."""
    state = copy.deepcopy(optimizer.state_dict())
    moments = copy.deepcopy(list(optimizer.optimizer.state.values()))

    def load(into):
        into.load_state_dict(state)
        for own, saved in zip(into.optimizer.state.values(), moments, strict=True):
            for key in ("exp_avg", "exp_avg_sq"):
                own[key].copy_(saved[key])

    return load


def with_its_own_watcher(run, layout):
    import healthpill

    _, model, optimizer = start(run, **layout)
    with healthpill.watch(model, optimizer, on_failure="raise") as watcher:
        train(model, optimizer, range(2))
        save(optimizer)(optimizer)
        train(model, optimizer, [2])
        facts = {"was_sound": watcher.check()}
        try:
            train(model, optimizer, [3], bad_step=3)
        except healthpill.TrainingFailure as failure:
            facts |= {"raised": failure.diagnosis["origin"]["op"], "stayed_sound": watcher.check()}
        optimizer.param_groups[0]["params"][0].data.view(-1)[0] = torch.nan
        tell(run, is_sound=watcher.check(), **facts)


def skipping(name, layout):
    """Its twin never meets the bad batch."""
    import healthpill

    weights = []
    for run, steps in ((f"{name}-twin", [0, 1, 3, 4]), (f"{name}-skip", range(5))):
        net, model, optimizer = start(run, **layout)
        with healthpill.watch(model, optimizer, on_failure="skip"):
            train(model, optimizer, steps, bad_step=2)
        weights.append(list(net.parameters()))
    tell(run, is_like_twin=all(map(torch.equal, *weights)))


dist.init_process_group("gloo")
for name, layout in {
    "float32": {"precision": "float32"},
    "bfloat16": {"precision": "bfloat16"},
    "float16": {"precision": "float16"},
    "distributed": {"precision": "bfloat16", "distributed": True},
    "fused": {"precision": "bfloat16", "distributed": True, "fused": True},
    "tensor": {"precision": "bfloat16", "tensor": 2},
    "pipeline": {"precision": "bfloat16", "pipeline": 2},
}.items():
    net, model, optimizer = start(name, **layout)
    losses, skipped = train(model, optimizer, range(STEPS))
    tell(name, losses=losses, skipped=skipped)
    if name in ("float32", "bfloat16", "distributed", "fused"):
        expect(name, weight=net.blocks[0].down.weight.detach().float())
    if name == "float16":  # There a bad step is a routine overflow.
        continue
    load = save(optimizer)
    _, model, resumed = start(f"{name}-resumed", **layout)
    load(resumed)
    train(model, resumed, range(STEPS, STEPS + 4), STEPS + 2)
    train(*start(f"{name}-late", **layout)[1:], range(LATE + 2), LATE)
    with_its_own_watcher(f"{name}-explicit", layout)
    if name in ("distributed", "pipeline"):
        skipping(name, layout)
dist.barrier()
dist.destroy_process_group()
